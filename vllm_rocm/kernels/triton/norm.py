"""Residual add, RMS norm and, for an FP8 GEMM, quantizing, in one pass."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.arguments import HeadNorm, Sandwich
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.tiles import power_of_two
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs
from vllm_rocm.kernels.triton.fp8 import row_output, store_row


@triton.jit
def _rms_norm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    branch_weight_ptr: tl.tensor,  # with the scalar, for a sandwich
    scalar_ptr: tl.tensor,
    eps: float,
    weight_offset: float,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    scales_stride: int,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    FNUZ: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, at = column < SIZE, token * SIZE + column
    x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + column, mask=inside, other=0.0).to(tl.float32) + weight_offset
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + at, mask=inside, other=0.0).to(tl.float32)
        if branch_weight_ptr is None:
            x += residual
        else:
            gain = tl.load(branch_weight_ptr + column, mask=inside, other=0.0).to(tl.float32)
            scalar = tl.load(scalar_ptr).to(tl.float32)
            x *= tl.rsqrt(tl.sum(x * x) / SIZE + eps) * (gain + weight_offset)
            x = (x + residual) * scalar
        stored = x.to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + at, stored, mask=inside)
        x = stored.to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * weight
    store_row(y, token, 0, out_ptr, scales_ptr, scales_stride, SIZE, GROUP, FNUZ, POWER_OF_TWO)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    residual: Tensor | None,
    fp8: Fp8Config | None,
) -> Matrix:
    return _launch(x, fp8, weight, residual, None, None, eps, offset)


def sandwich_norm(
    x: Tensor, residual: Tensor | None, norms: Sandwich, fp8: Fp8Config | None
) -> Matrix:
    weights = norms.stream_weight, residual, norms.branch_weight, norms.scalar
    return _launch(x, fp8, *weights, norms.eps, norms.offset)


def _launch(x: Tensor, fp8: Fp8Config | None, *inputs: Tensor | float | None) -> Matrix:
    assert x.is_contiguous()
    out, programs, arguments = row_output(x, x.shape[1], fp8, whole_rows=True)
    _rms_norm[(programs,)](x, *inputs, **arguments, **EARLY)
    return out


@triton.jit
def _joint_norm(
    qkv_ptr: tl.tensor,
    query_weight_ptr: tl.tensor,
    key_weight_ptr: tl.tensor,
    means_ptr: tl.tensor,
    eps: float,
    QUERY: tl.constexpr,
    KEY: tl.constexpr,
    BLOCK: tl.constexpr,
    RANKS: tl.constexpr,
    MEASURES: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, part, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    size, at = tl.where(part == 0, QUERY, KEY), token * (QUERY + 2 * KEY) + part * QUERY + column
    x = tl.load(qkv_ptr + at, mask=column < size, other=0.0).to(tl.float32)
    mean = tl.sum(x * x) / (size * RANKS) if MEASURES else tl.load(means_ptr + token * 4 + part)
    if MEASURES and RANKS > 1:
        tl.store(means_ptr + token * 4 + part + 2 * tl.arange(0, 2), mean)
    else:
        weight = tl.load(query_weight_ptr + column, mask=column < QUERY * (1 - part), other=0.0)
        weight += tl.load(key_weight_ptr + column, mask=column < KEY * part, other=0.0)
        y = x * tl.rsqrt(mean + eps) * weight.to(tl.float32)
        tl.store(qkv_ptr + at, y.to(qkv_ptr.dtype.element_ty), mask=column < size)


def joint_norm(
    qkv: Tensor, norm: HeadNorm, ranks: int, all_reduce: Callable[[Tensor], Tensor]
) -> None:
    assert qkv.is_contiguous()
    weights, launch = (norm.query_weight, norm.key_weight), _joint_norm[(len(qkv), 2)]
    sizes = (*map(len, weights), power_of_two(len(weights[0])), ranks)
    # Each twice, as the custom all-reduce takes only multiples of 16 bytes.
    means = qkv.new_empty(len(qkv), 4, dtype=torch.float32)
    launch(qkv, *weights, means, norm.eps, *sizes, True, **EARLY)
    if ranks > 1:
        launch(qkv, *weights, all_reduce(means), norm.eps, *sizes, False, **EARLY)
