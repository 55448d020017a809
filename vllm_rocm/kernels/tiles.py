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
    waves: int = 0  # that must fit on a SIMD, which bounds the registers; 0: no bound
    one_loop: bool = False  # over all keys, masked. A second one, with no mask, takes registers.

    def __str__(self) -> str:
        """Tuning files store it."""
        options = {"m": self.matrix_size, "w": self.waves, "l": int(self.one_loop)}
        suffix = "".join(f"{letter}{value}" for letter, value in options.items() if value)
        return f"{self.queries}x{self.keys}x{self.warps}x{self.stages}{suffix}"

    @property
    def launch_options(self) -> dict[str, int]:
        """Triton refuses the last two unless the card is AMD's."""
        options = {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "matrix_instr_nonkdim": self.matrix_size,
            "waves_per_eu": self.waves,
        }
        return {name: value for name, value in options.items() if value}


def padded(size: int) -> int:
    """The next size that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())


def is_hopper_class(device: DeviceSpec) -> bool:
    return device.matrix_instructions == "mma" and device.lds_bytes >= 160 * 1024


def searched_tiles(device: DeviceSpec, programs: Sequence[tuple[int, int]]) -> list[Tiles]:
    """For `vllm-rocm tune`, from pairs of queries and warps. One that overflows the LDS loses."""
    stages = (3, 5) if device.matrix_instructions == "mma" else (1, 2)
    options = itertools.product(programs, (32, 64, 128), stages)
    return [Tiles(queries, keys, warps, depth) for (queries, warps), keys, depth in options]
