"""What is counted for a kernel, and what each card can afford."""

import re
from dataclasses import dataclass
from typing import Literal

from benchmarks.counts.machine_code import MATRIX, MachineCode
from vllm_rocm.platforms.rocm import CARDS

# AMD's peak clock in GHz and bandwidth in GB/s, for the cards of `CARDS`.
_RATES = {
    "gfx90a": (1.7, 1638),
    "gfx942": (2.1, 5300),
    "gfx950": (2.4, 8000),
    "gfx1030": (2.25, 512),
    "gfx1100": (2.5, 960),
    "gfx1151": (2.9, 256),
    "gfx1201": (2.9, 640),
}
_LANES_PER_UNIT = 64
_SIMDS = 4  # that share an LDS: a unit of CDNA, or a pair of RDNA's

Kind = Literal["gemm", "packed", "attention", "state", "chunks", "other"]


def budget(arch: str) -> float:
    """The vector instructions that a lane can issue for each byte, at the card's full bandwidth."""
    clock, bandwidth = _RATES[arch]
    return CARDS[arch].compute_units * _LANES_PER_UNIT * clock / bandwidth


def waves_per_simd(arch: str, registers: int, lds: int, threads: int) -> float:
    """Of whole workgroups. Scalar registers never allow fewer than seven, and are left out."""
    card = CARDS[arch]
    if card.wave_width == 64:
        file, step, most, lds_bytes = 512, 8, 8, card.lds_bytes
    else:
        file, step = (1536, 24) if card.matrix_instructions else (1024, 16)
        most, lds_bytes = 16, 2 * card.lds_bytes
    page, waves = lds_bytes // 128, -(-threads // card.wave_width)  # the LDS is dealt in pages
    by_registers = min(most, file // (-(-registers // step) * step)) * _SIMDS // waves
    by_lds = 128 // -(-lds // page) if lds else by_registers
    return min(by_registers, by_lds) * waves / _SIMDS


@dataclass(frozen=True)
class Count:
    arch: str
    compiler: str
    kernel: str
    variant: str  # template arguments, or a launch shape and the type of the input
    models: list[str]  # that launch it. Native kernels are built for none in particular.
    kind: Kind
    head_size: int | None
    default: bool  # False: a rival, which runs only where the first start finds it faster
    share: float | None  # of the budget. None unless memory bounds the kernel.
    waves: float
    registers: int
    spills: int
    lds: int
    threads: int
    instructions: list[str]  # each once
    streams: bool  # it has a loop with wide or non-temporal loads
    non_temporal: bool

    @property
    def matrix_instructions(self) -> list[str]:
        return [name for name in self.instructions if re.match(MATRIX, name)]

    def __str__(self) -> str:
        share = "-" if self.share is None else f"{self.share:.0%}"
        figures = f"{share:>6} {self.waves:5g} {self.registers:9} {self.spills:6} {self.lds:6}"
        words = (self.kernel, self.variant, *self.models[:1], "" if self.default else "(rival)")
        return f"{figures}  {' '.join(filter(None, words))}"


HEADINGS = "budget waves registers spills    LDS  kernel"


def figures(
    arch: str,
    code: MachineCode,
    lane_bytes: float,
    dynamic_lds: int = 0,
    inner_turns: int = 1,
    *,
    whole: bool = False,
) -> dict:
    """Those of a `Count`. `lane_bytes`: what a lane gets from memory in a turn of the loop.

    `whole`: the kernel itself is that turn, and its loops are the inner ones.
    """
    notes, loop = code.notes, code.whole_with(inner_turns) if whole else code.loop_with(inner_turns)
    registers, threads = int(notes["vgpr_count"]), int(notes["max_flat_workgroup_size"])
    lds = int(notes["group_segment_fixed_size"]) + dynamic_lds
    return {
        "arch": arch,
        "share": loop.vector_instructions / lane_bytes / budget(arch) if lane_bytes else None,
        "waves": waves_per_simd(arch, code.allotted_registers, lds, threads),
        "registers": registers,
        "spills": max(
            int(notes["vgpr_spill_count"]), int(notes["private_segment_fixed_size"]) // 4
        ),
        "lds": lds,
        "threads": threads,
        "instructions": code.instructions,
        "streams": bool(loop.once_bytes or loop.wide_bytes),
        "non_temporal": loop.once_bytes > 0,
    }
