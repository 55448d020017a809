"""The launch shapes of the Triton GEMMs, as pure functions of the device and the sizes.

They only propose. The first start times a few of them, and `vllm-rocm tune` all.
"""

import itertools
from dataclasses import astuple, dataclass, replace

from vllm_rocm.config import DTYPE_BYTES, ModelShape
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.fp8 import BLOCK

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
class Gemm:
    """What a launch shape has to suit."""

    tokens: int  # that share a weight
    weight: tuple[int, int]
    x_bytes: int  # of one number
    weight_bytes: int
    may_split: bool

    @staticmethod
    def of(
        shape: ModelShape, tokens: int, weight: tuple[int, int], *, fp8: bool, may_split: bool
    ) -> "Gemm":
        wide = DTYPE_BYTES[shape.dtype]
        narrow_x = fp8 and shape.activations_fp8
        return Gemm(tokens, weight, 1 if narrow_x else wide, 1 if fp8 else wide, may_split)


def most_ungrouped_tokens(experts: int, top_k: int) -> int:
    """So few tokens seldom share an expert, and grouping them would only cost a launch."""
    return max(1, experts // (4 * top_k))


def proposals(device: DeviceSpec, gemm: Gemm) -> list[GemmTiles]:
    """The likeliest to be fastest first."""
    tokens = min(128, max(16, 1 << (gemm.tokens - 1).bit_length()))
    if device.matrix_instructions == "wmma":  # larger tiles spill registers
        tokens = min(tokens, 64)
    sizes = [(tokens, 64), (tokens, 128)] if tokens < 128 else [(128, 128), (64, 128)]
    if tokens == 128 and gemm.x_bytes == gemm.weight_bytes == 2 and device.lds_bytes > 2**17:
        sizes.insert(0, (128, 256))  # scaled sums need registers for two tiles
    return [_completed(device, gemm, *size) for size in sizes]


def variations(device: DeviceSpec, gemm: Gemm) -> list[GemmTiles]:
    """For a long search. One that overflows the LDS just loses."""
    first = proposals(device, gemm)[0]
    heights = {max(16, first.tokens // 2), first.tokens}
    found = [_completed(device, gemm, *s) for s in itertools.product(heights, (32, 64, 128, 256))]
    return [*found, *(replace(tiles, stages=max(1, tiles.stages - 1)) for tiles in found)]


def _completed(device: DeviceSpec, gemm: Gemm, tokens: int, outputs: int) -> GemmTiles:
    column_bytes = tokens * gemm.x_bytes + outputs * gemm.weight_bytes
    nvidia = device.matrix_instructions == "mma"
    depth = BLOCK
    while depth > 32 and depth * column_bytes > min(48 * 1024, device.lds_bytes // 3 or 2**15):
        depth //= 2
    # Enough stages to keep memory busy, in room that leaves some for a second program.
    stage_bytes = depth * column_bytes
    stages = (
        min(max(4, 2**16 // stage_bytes + 1), 6, device.lds_bytes // stage_bytes) if nvidia else 2
    )
    warps = 8 if tokens * outputs >= 128 * 128 else 4
    n, k = gemm.weight
    programs = -(-gemm.tokens // tokens) * -(-n // outputs)
    splits = min(2 * device.compute_units // programs, k // (4 * BLOCK), _MAX_SPLITS)
    return GemmTiles(tokens, outputs, depth, warps, stages, max(1, splits) if gemm.may_split else 1)
