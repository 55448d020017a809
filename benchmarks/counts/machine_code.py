"""Reads the kernels of an AMD code object: their resources, instructions and streaming loop."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

HIP = Path(__file__).parents[2] / ".hip"
_MATRIX = r"v_(?:mfma|smfmac|wmma|swmmac)_\w+"
# gfx950 can also load straight into the LDS.
_LOAD = re.compile(r"\s*(?:global|buffer|flat)_load_(?:lds_)?(?:dword(?:x(\d))?|b(\d+))\b")
_NON_TEMPORAL = re.compile(r"\b(nt|slc|th:TH_LOAD_NT)\b")


@dataclass(frozen=True)
class Loop:
    """One turn, for one lane, with every branch in it counted as taken."""

    vector_instructions: int = 0  # but those of the matrix cores. A `v_dual_` pair is one.
    once_bytes: int = 0  # of non-temporal loads
    wide_bytes: int = 0  # of all loads of 8 bytes or more

    @staticmethod
    def of(lines: list[str]) -> "Loop":
        loads = [
            (int(load[2]) // 8 if load[2] else 4 * int(load[1] or 1), line)
            for line in lines
            if (load := _LOAD.match(line))
        ]
        return Loop(
            sum(bool(re.match(rf"\s*(?!{_MATRIX})v_", line)) for line in lines),
            sum(size for size, line in loads if _NON_TEMPORAL.search(line)),
            sum(size for size, _ in loads if size >= 8),
        )


@dataclass(frozen=True)
class MachineCode:
    notes: dict[str, str]
    listing: str

    @property
    def matrix_instructions(self) -> list[str]:
        return sorted(set(re.findall(rf"\b{_MATRIX}", self.listing)))

    @cached_property
    def loop(self) -> Loop:
        """The shortest of those that load most. Non-temporal loads and matrices come first."""

        def rank(lines: list[str]) -> tuple[int, ...]:
            loop, multiplies = Loop.of(lines), bool(re.search(_MATRIX, "".join(lines)))
            return (
                loop.once_bytes,
                multiplies,
                0 if loop.once_bytes else loop.wide_bytes,
                -len(lines),
            )

        return Loop.of(max(self.loops(), key=rank, default=[]))

    def loops(self) -> Iterator[list[str]]:
        lines, labels = self.listing.splitlines(), {}
        for at, line in enumerate(lines):
            if label := re.search(r"<(L\d+)>:$", line):
                labels[label[1]] = at
            elif (jump := re.match(r"\s*s_c?branch\w* (L\d+)", line)) and jump[1] in labels:
                yield lines[labels[jump[1]] : at]


def llvm(tool: str, *arguments: object) -> str:
    return subprocess.check_output([HIP / "llvm" / tool, *map(str, arguments)], text=True)


def kernels_in(code_object: bytes) -> dict[str, MachineCode]:
    """By their symbols."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(code_object)
        listing = llvm("llvm-objdump", "-d", "--symbolize-operands", file.name)
        entries = re.split(r"\n  - ", llvm("llvm-readelf", "--notes", file.name))
    _, *parts = re.split(r"^\w+ <(?!L\d+>)(\w+)>:\n", listing, flags=re.M)
    listings = dict(zip(parts[::2], parts[1::2], strict=True))
    notes = (dict(re.findall(r"\.(\w+): +(\S+)", e)) for e in entries if ".vgpr_count" in e)
    by_name = {each["symbol"].removesuffix(".kd"): each for each in notes}
    return {name: MachineCode(each, listings[name]) for name, each in by_name.items()}
