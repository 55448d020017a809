"""The launch shape of a Triton attention kernel."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_rocm.device_spec import DeviceSpec

PREFIX_QUERIES = 64  # (row, head) pairs that share one read of a prefix


@dataclass(frozen=True)
class Tiles:
    queries: int  # (token, head) pairs of a program
    keys: int  # of one turn of its loop
    warps: int
    stages: int
    matrix_size: int = 0  # of an MFMA instruction's result, 16 or 32; 0: Triton chooses
    waves: int = 0  # on a SIMD, no fewer and no more, which bounds the registers; 0: no bound
    one_loop: bool = False  # over all keys, masked. A second one, with no mask, takes registers.
    # With a window, the loop with no mask takes the keys between its two edges.
    masks_edges: bool = False
    tracks_top: bool = False  # of the scores in every loop, so there is no code to start again
    # Both cut the registers of a wide head; 0: the whole head.
    score_dims: int = 0  # of each product that adds to the scores. Queries are reloaded for it.
    value_dims: int = 0  # of a program's results. Each such program works out all the scores.
    registers: int = 0  # the most of a thread, on NVIDIA, where `waves` means nothing; 0: no bound

    def __str__(self) -> str:
        sizes = self.queries, self.keys, self.warps, self.stages
        loops = {"l": self.one_loop, "e": self.masks_edges, "t": self.tracks_top}
        cuts = {"d": self.score_dims, "v": self.value_dims, "r": self.registers}
        return shape_name(sizes, m=self.matrix_size, w=self.waves, **loops, **cuts)

    @property
    def launch_options(self) -> dict[str, int]:
        options = triton_options(self.warps, self.stages, self.matrix_size, self.waves)
        return options | ({"maxnreg": self.registers} if self.registers else {})


def shape_name(sizes: Sequence[int], **options: int) -> str:
    """Tuning files store it. An option that is not set leaves no trace, so older names hold."""
    suffix = "".join(f"{letter}{value:d}" for letter, value in options.items() if value)
    return "x".join(map(str, sizes)) + suffix


def triton_options(
    warps: int, stages: int, matrix_size: int, waves: int, packs: int = 0
) -> dict[str, int]:
    """Triton refuses the last three unless the card is AMD's."""
    for_amd = {"matrix_instr_nonkdim": matrix_size, "waves_per_eu": waves, "kpack": packs}
    return {"num_warps": warps, "num_stages": stages} | {n: v for n, v in for_amd.items() if v}


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def padded(size: int) -> int:
    """The next size that `tl.dot` takes."""
    return max(16, power_of_two(size))


def is_hopper_class(device: DeviceSpec) -> bool:
    return device.matrix_instructions == "mma" and device.lds_bytes >= 160 * 1024


def has_hoppers_lds(device: DeviceSpec) -> bool:
    """An A100 has less, which is too little for the large tiles of wide heads."""
    return device.lds_bytes >= 227 * 1024


def searched_tiles(device: DeviceSpec, programs: Sequence[tuple[int, int]]) -> list[Tiles]:
    """For `vllm-rocm tune`, from pairs of queries and warps. One that overflows the LDS loses."""
    stages = (3, 5) if device.matrix_instructions == "mma" else (1, 2)
    options = itertools.product(programs, (32, 64, 128), stages)
    return [Tiles(queries, keys, warps, depth) for (queries, warps), keys, depth in options]
