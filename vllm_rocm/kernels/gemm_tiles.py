"""The launch shapes of the Triton GEMMs, as pure functions of the device and the sizes.

They only propose. The first start times a few of them, and `vllm-rocm tune` all.
"""

import itertools
from dataclasses import astuple, dataclass, replace

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.encodings.fp8 import BLOCK

_MAX_SPLITS = 8
EXPERTS_SCRATCH_BYTES = 2**30  # a batch that would need more goes through in chunks


@dataclass(frozen=True)
class GemmTiles:
    tokens: int
    outputs: int
    depth: int  # of one turn of the loop over k
    warps: int
    stages: int
    splits: int = 1  # of k, among programs

    def __str__(self) -> str:
        return "x".join(map(str, astuple(self)))


@dataclass(frozen=True)
class GemmSize:
    """What a launch shape has to suit."""

    tokens: int  # that share a weight
    weight: tuple[int, int]
    x_bytes: int  # of one number
    weight_bytes: int
    may_split: bool

    @property
    def widens(self) -> bool:
        return self.weight_bytes < self.x_bytes


def most_ungrouped_tokens(experts: int, top_k: int) -> int:
    """So few tokens seldom share an expert, and grouping them would only cost a launch."""
    return max(1, experts // (4 * top_k))


def proposals(device: DeviceSpec, gemm: GemmSize) -> list[GemmTiles]:
    """The likeliest to be fastest first."""
    roomy = device.lds_bytes > 2**17 and device.matrix_instructions == "mma"
    # Widening costs the same for any number of tokens. Larger tiles spill registers on a Radeon.
    tallest = 256 if roomy and gemm.widens else 64 if device.matrix_instructions == "wmma" else 128
    tokens = min(tallest, max(16, 1 << (gemm.tokens - 1).bit_length()))
    if tokens < 128:
        sizes = [(tokens, 64), (tokens, 128)]
    elif gemm.widens:
        sizes = [(tokens, 128), (128, 64)]
    elif gemm.x_bytes == 1:  # scaled sums take the registers of two tiles
        sizes = [(64, 128), (64, 64) if gemm.tokens <= 256 else (128, 128)]
    else:
        sizes = [(128, 256), (128, 128)] if roomy and gemm.x_bytes == 2 else [(128, 128), (64, 128)]
    return [_completed(device, gemm, *size) for size in sizes]


def variations(device: DeviceSpec, gemm: GemmSize) -> list[GemmTiles]:
    """For a long search. One that overflows the LDS just loses."""
    first = proposals(device, gemm)[0]
    heights = {max(16, first.tokens // 2), first.tokens}
    found = [_completed(device, gemm, *s) for s in itertools.product(heights, (32, 64, 128, 256))]
    return [*found, *(replace(tiles, stages=max(1, tiles.stages - 1)) for tiles in found)]


def _completed(device: DeviceSpec, gemm: GemmSize, tokens: int, outputs: int) -> GemmTiles:
    column_bytes = tokens * gemm.x_bytes + outputs * gemm.weight_bytes
    nvidia, radeon = device.matrix_instructions == "mma", device.matrix_instructions == "wmma"
    # Widened weights take registers, of which a Radeon has few.
    depth = BLOCK // 2 if gemm.widens and radeon else BLOCK
    while depth > 32 and depth * column_bytes > min(48 * 1024, device.lds_bytes // 3 or 2**15):
        depth //= 2
    stages, programs_per_unit = 2, 2
    if nvidia:
        # A small tile needs a long queue to keep memory busy. Widening needs many programs instead.
        small = depth * column_bytes <= 2**14 and not gemm.widens
        stages = min(6 if small else 4, device.lds_bytes * 7 // 8 // (depth * column_bytes))
        programs_per_unit = 3 if gemm.widens and tokens <= 64 else 1
    warps = 8 if tokens * outputs >= (64 if radeon else 128) * 128 else 4
    n, k = gemm.weight
    programs = -(-gemm.tokens // tokens) * -(-n // outputs)
    splits = min(programs_per_unit * device.compute_units // programs, k // 1024, _MAX_SPLITS)
    return GemmTiles(tokens, outputs, depth, warps, stages, max(1, splits) if gemm.may_split else 1)
