"""Reads the kernels of an AMD code object: their resources, instructions and streaming loop."""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import networkx

HIP = Path(__file__).parents[2] / ".hip"
MATRIX = r"v_(?:mfma|smfmac|wmma|swmmac)_\w+"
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
            sum(bool(re.match(rf"\s*(?!{MATRIX})v_", line)) for line in lines),
            sum(size for size, line in loads if _NON_TEMPORAL.search(line)),
            sum(size for size, _ in loads if size >= 8),
        )


@dataclass(frozen=True)
class MachineCode:
    notes: dict[str, str]
    listing: str
    allotted_registers: int  # more than it uses, if it was compiled for a number of waves

    @property
    def instructions(self) -> list[str]:
        return sorted(set(re.findall(r"^\s+(\w+)", self.listing, re.M)))

    @property
    def multiplies_matrices(self) -> bool:
        return bool(re.search(MATRIX, self.listing))

    @cached_property
    def loop(self) -> Loop:
        return self.loop_with(inner_turns=1)

    def loop_with(self, inner_turns: int) -> Loop:
        """The one that loads most, where non-temporal loads and matrices tell it.

        Otherwise the busiest that loads, so that no share comes out too low.
        """

        def rank(lines: list[str]) -> tuple[int, ...]:
            loop, multiplies = Loop.of(lines), bool(re.search(MATRIX, "".join(lines)))
            if loop.once_bytes or multiplies:
                return 2, loop.once_bytes, loop.wide_bytes, loop.vector_instructions
            return loop.wide_bytes > 0, loop.vector_instructions

        return Loop.of(max(self.loops(inner_turns), key=rank, default=[]))

    def whole_with(self, turns: int) -> Loop:
        """All of the kernel, with so many turns of each loop."""
        repeated = [line for lines in self.loops() for line in lines] * (turns - 1)
        return Loop.of(self.listing.splitlines() + repeated)

    def loops(self, inner_turns: int = 1) -> Iterator[list[str]]:
        """Each with all the blocks that a turn may pass through, wherever they lie.

        Those of a loop inside it come `inner_turns` times.
        """
        blocks, flow = [[]], networkx.DiGraph({0: []})
        for line in self.listing.splitlines():
            at = len(blocks) - 1
            blocks[at].append(line)
            if label := re.search(r"<(L\d+)>:$", line):
                flow.add_edges_from([(at, at + 1), (label[1], at + 1)])
            elif jump := re.match(r"\s*s_(c?)branch\w* (L\d+)", line):
                flow.add_edges_from([(at, jump[2]), *([(at, at + 1)] if jump[1] else [])])
            elif "s_endpgm" not in line:
                continue
            blocks.append([])
        # The empty block behind a jump would look like a second way into the loop that follows it.
        flow = flow.subgraph(networkx.descendants(flow, 0) | {0})
        for nodes in _cycles(flow):
            entries = {to for _, to in networkx.edge_boundary(flow, set(flow) - nodes, nodes)}
            inner = set().union(*_cycles(flow.subgraph(nodes - entries)))
            turns = {at: inner_turns if at in inner else 1 for at in nodes}
            yield [line for at, block in enumerate(blocks) for line in block * turns.get(at, 0)]


def _cycles(flow: networkx.DiGraph) -> list[set]:
    return [nodes for nodes in networkx.strongly_connected_components(flow) if len(nodes) > 1]


def llvm(tool: str, *arguments: object) -> str:
    return subprocess.check_output([HIP / "llvm" / tool, *map(str, arguments)], text=True)


def kernels_in(code_objects: Sequence[bytes]) -> list[dict[str, MachineCode]]:
    """Those of each, by their symbols. LLVM's tools start slowly, so each gets all the files."""
    if not code_objects:
        return []
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(at)) for at in range(len(code_objects))]
        for file, code in zip(files, code_objects, strict=True):
            file.write_bytes(code)
        printed = (
            llvm("llvm-objdump", "-d", "--symbolize-operands", *files),
            llvm("llvm-objdump", "-D", "--section=.rodata", *files),
            llvm("llvm-readelf", "--notes", *files),
        )
    # llvm-readelf prints no heading for a single file.
    by_file = (re.split(rf"\n.*{re.escape(folder)}/.*", text)[-len(files) :] for text in printed)
    return [_parse(*texts) for texts in zip(*by_file, strict=True)]


def _parse(listing: str, descriptors: str, metadata: str) -> dict[str, MachineCode]:
    entries = re.split(r"\n  - ", metadata)
    _, *parts = re.split(r"^\w+ <(?!L\d+>)(\w+)>:\n", listing, flags=re.M)
    listings = dict(zip(parts[::2], parts[1::2], strict=True))
    notes = (dict(re.findall(r"\.(\w+): +(\S+)", e)) for e in entries if ".vgpr_count" in e)
    by_name = {each["symbol"].removesuffix(".kd"): each for each in notes}
    allotted = dict(re.findall(r"<(\w+)\.kd>:.*?_next_free_vgpr (\d+)", descriptors, re.S))
    return {
        name: MachineCode(each, listings[name], int(allotted[name]))
        for name, each in by_name.items()
    }
