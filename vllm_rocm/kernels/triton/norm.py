"""Residual add and RMS norm in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rms_norm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + column, mask=inside, other=0.0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + at, mask=inside, other=0.0).to(tl.float32)
        stored = x.to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + at, stored, mask=inside)
        x = stored.to(tl.float32)
    out = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * weight
    tl.store(out_ptr + at, out.to(out_ptr.dtype.element_ty), mask=inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor:
    assert x.is_contiguous()
    tokens, size = x.shape
    out, block = torch.empty_like(x), 1 << (size - 1).bit_length()
    warps = min(max(block // 512, 1), 16)
    _rms_norm[(tokens,)](x, weight, residual, out, eps, size, block, num_warps=warps)
    return out
