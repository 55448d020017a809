"""The launch shape of a Triton attention kernel."""

import itertools
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from vllm_rocm.device_spec import DeviceSpec

PREFIX_QUERIES = 64  # (row, head) pairs that share one read of a prefix


@dataclass(frozen=True)
class Tiles:
    queries: int  # (token, head) pairs of a program
    keys: int  # of one turn of its loop
    warps: int
    stages: int

    def __str__(self) -> str:
        return "x".join(map(str, astuple(self)))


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
