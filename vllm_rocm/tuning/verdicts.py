"""The file of verdicts for one device, one set of versions and one model shape."""

import functools
import hashlib
import json
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vllm_rocm import kernels, ops
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.native import builder
from vllm_rocm.logger import logger, warn_once
from vllm_rocm.platforms import detect
from vllm_rocm.text_files import read_json

FORMAT_VERSION = 1
OK, WRONG, CRASHED, FAILED = "ok", "wrong", "crashed", "failed"


@dataclass(frozen=True)
class Verdict:
    status: str
    error: float | None = None  # relative, in the worst row
    microseconds: float | None = None
    gb_per_s: float | None = None
    detail: str = ""


@functools.cache
def kernel_source_hash() -> str:
    digest = hashlib.sha256(builder.source_hash().encode())
    for package in (kernels, ops):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def setup_fingerprint(device: DeviceSpec) -> dict[str, object]:
    """What every verdict depends on."""
    return {
        "device": f"{device.name}, {device.arch}, {device.compute_units} units",
        "versions": detect.versions(),
        "source": kernel_source_hash(),
    }


class VerdictFile:
    def __init__(self, folder: Path, fingerprint: dict[str, Any]) -> None:
        name = hashlib.sha256(json.dumps(fingerprint, sort_keys=True).encode()).hexdigest()[:16]
        self.path, self._fingerprint = folder / f"{name}.json", fingerprint
        self.verdicts = self._load()  # by site, then by kernel
        self.changed = False

    def _load(self) -> dict[str, dict[str, Verdict]]:
        try:
            stored = _read_tuning_file(self.path)["verdicts"] if self.path.exists() else {}
            return {site: {k: Verdict(**v) for k, v in at.items()} for site, at in stored.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            warn_once(f"Checking the kernels again, for {self.path} is unusable: {error}")
            return {}

    def record(self, site: str, kernel: str, verdict: Verdict) -> None:
        self.verdicts.setdefault(site, {})[kernel] = verdict
        self.changed = True

    def save(self, chosen: dict[str, str], *, forget: tuple[str, str] | None = None) -> None:
        """By rename, so that jobs that share the folder never read half a file."""
        for site, theirs in self._load().items():  # what other jobs found in the meantime
            ours = self.verdicts.setdefault(site, {})
            ours |= {k: v for k, v in theirs.items() if k not in ours or v.status == CRASHED}
        if forget:  # a site and a kernel
            self.verdicts.get(forget[0], {}).pop(forget[1], None)
        content = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self._fingerprint,
            "chosen": chosen,
            "verdicts": {
                site: {name: asdict(verdict) for name, verdict in by_kernel.items()}
                for site, by_kernel in self.verdicts.items()
            },
        }
        try:
            with tempfile.TemporaryDirectory(dir=self.path.parent) as work:
                Path(work, "new").write_text(json.dumps(content, indent=1) + "\n")
                os.replace(Path(work, "new"), self.path)
        except OSError as error:
            logger.warning("The kernels' verdicts were not saved: %s", error)
        self.changed = False


def pinned_choices(path: Path) -> dict[str, str]:
    chosen = _read_tuning_file(path).get("chosen")
    if not (isinstance(chosen, dict) and all(isinstance(name, str) for name in chosen.values())):
        raise ValueError(f'The tuning file {path} needs "chosen": an object from site to kernel')
    return chosen


def _read_tuning_file(path: Path) -> dict[str, Any]:
    try:
        content = read_json(path)
    except (OSError, ValueError) as error:
        raise ValueError(f"The tuning file cannot be read: {error}") from None
    if content.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"{path} is not a tuning file of format_version {FORMAT_VERSION}")
    return content
