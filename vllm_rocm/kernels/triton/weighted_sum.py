"""Adds up a token's partial results: those of its experts, or the parts of a split GEMM."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs

_BLOCK = 512


@triton.jit
def _weighted_sum(
    parts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: int,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    per_token = tl.cdiv(size, BLOCK)
    token = (tl.program_id(0) // per_token).to(tl.int64)
    column = tl.program_id(0) % per_token * BLOCK + tl.arange(0, BLOCK)
    out = tl.zeros([BLOCK], tl.float32)
    for index in tl.static_range(COUNT):  # unrolled, so that all loads are in flight at once
        row = token * COUNT + index
        part = tl.load(parts_ptr + row * size + column, mask=column < size, other=0.0)
        if weights_ptr is None:
            out += part.to(tl.float32)
        else:
            weight = tl.load(weights_ptr + row)
            out += tl.where(weight == 0, 0.0, part.to(tl.float32) * weight)
    tl.store(out_ptr + token * size + column, out.to(out_ptr.dtype.element_ty), mask=column < size)


def weighted_sum(parts: Tensor, weights: Tensor | None, out: Tensor) -> None:
    """`parts` is [tokens, count, size]. One of weight 0 may hold anything."""
    tokens, count, size = parts.shape
    grid = (tokens * -(-size // _BLOCK),)
    _weighted_sum[grid](parts, weights, out, size, count, _BLOCK, num_warps=2, **EARLY)
