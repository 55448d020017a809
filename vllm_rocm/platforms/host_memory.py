"""How much memory the host has for this process, within the limits of its container or job."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vllm_rocm import envs

_LEAST_RESERVE, _RESERVE_SHARE = 2 * 2**30, 1 / 16
# By the controller's name in /proc/self/cgroup, which is empty in version 2: the files of its
# limits and of its use, and the prefix of the statistics that include the groups below it.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


class HostMemory(NamedTuple):
    total: int
    available: int  # with the cached files that the kernel would drop

    @property
    def spare(self) -> int:
        return max(0, self.available - max(_LEAST_RESERVE, int(self.total * _RESERVE_SHARE)))


def read(root: Path = Path("/")) -> HostMemory:
    kib = _figures(root / "proc/meminfo")
    found = [HostMemory(kib["MemTotal"] * 1024, kib["MemAvailable"] * 1024), *_limits(root)]
    return HostMemory(min(each.total for each in found), min(each.available for each in found))


def allot(spare: int, replicas: float) -> dict[str, str]:
    """The environment that holds a replica to its part of `spare`.

    That is read once, before any of them loads. Replicas that each read it would all count on the
    same memory, or if they divided it, the late ones would get a part of what was left.
    """
    part = envs.read().host_memory_bytes or max(1, int(spare / replicas))
    return {"VLLM_ROCM_HOST_MEMORY_BYTES": str(part)}


def identity() -> str:
    """The same for all processes that share this memory, whatever their containers are called."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def _limits(root: Path) -> Iterator[HostMemory]:
    for controller, folder in _cgroups(root):
        limits, usage, prefix = _CGROUP_FILES[controller]
        for name in limits:
            with suppress(OSError, ValueError):  # no such file, or "max"
                limit, used = (int((folder / file).read_text()) for file in (name, usage))
                stats = _figures(folder / "memory.stat")
                cached = sum(stats.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield HostMemory(limit, limit - used + cached)


def _cgroups(root: Path) -> Iterator[tuple[str, Path]]:
    """This process's, and all above them: Slurm limits the job, and runs it in a group below."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _CGROUP_FILES:
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield controller, root / "sys/fs/cgroup" / controller / group


def _figures(file: Path) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"^(\w+):? +(\d+)", file.read_text(), re.M)}
