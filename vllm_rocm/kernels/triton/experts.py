"""The grouped GEMM of kernels/experts.py."""

from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import Gate
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.experts import Steps
from vllm_rocm.kernels.experts import experts as run_steps
from vllm_rocm.kernels.gemm_tiles import GemmTiles
from vllm_rocm.kernels.triton.activation import activate, gated
from vllm_rocm.kernels.triton.chiplets import banded
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs
from vllm_rocm.kernels.triton.product import product, product_arguments
from vllm_rocm.kernels.triton.routing import group_pairs
from vllm_rocm.kernels.triton.weighted_sum import weighted_sum


@triton.jit
def _experts_gemm(
    out_ptr: tl.tensor,  # a row for each pair
    tiles_ptr: tl.tensor,  # from `group_pairs`; with no order, each pair's expert
    order_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    experts: int,
    out_size: int,
    expert_stride: tl.int64,
    expert_scales_stride: int,
    PAIRS_PER_ROW: tl.constexpr,  # of x
    GATE: tl.constexpr,  # a `Gate`, or None
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    n: int,
    k: int,
    x_scales_stride: int,
    weight_stride: int,
    FORM: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHIPLETS: tl.constexpr,
) -> None:
    wait_for_inputs()
    per_tile, lane = tl.cdiv(n, OUTPUTS), tl.arange(0, TOKENS)
    if CHIPLETS > 1:  # neighbouring tiles often have the same expert
        tile, part = banded(tl.num_programs(0) // per_tile, 1, per_tile, CHIPLETS)
    else:
        tile, part = tl.program_id(0) // per_tile, tl.program_id(0) % per_tile
    if order_ptr is None:
        expert, pair, real = tl.load(tiles_ptr + tile), tile + lane * 0, lane == 0
        if expert == experts:  # another rank's
            return
    else:
        expert = tl.load(tiles_ptr + tile * 3)
        first, end = tl.load(tiles_ptr + tile * 3 + 1), tl.load(tiles_ptr + tile * 3 + 2)
        if first >= end or expert == experts:
            return
        pair, real = tl.load(order_ptr + first + lane % (end - first)), first + lane < end

    row = tl.minimum(part * OUTPUTS + tl.arange(0, OUTPUTS), n - 1)
    if GATE is not None:  # each gate beside its up projection
        row = row // 2 + row % 2 * (n // 2)
    if weight_scales_ptr is not None:
        weight_scales_ptr += expert * expert_scales_stride
    if zeros_ptr is not None:
        zeros_ptr += expert * expert_scales_stride
    if factors_ptr is not None:
        factors_ptr += expert * n
    out = product(
        x_ptr, x_scales_ptr, weight_ptr + expert.to(tl.int64) * expert_stride, weight_scales_ptr,
        zeros_ptr, factors_ptr, pair // PAIRS_PER_ROW, row, 0, k, n, k,
        x_scales_stride, weight_stride, FORM, FORM.block_rows >= OUTPUTS and GATE is None,
    )  # fmt: skip
    if bias_ptr is not None:
        out += tl.load(bias_ptr + expert * n + row).to(tl.float32)[None, :]
    if GATE is not None:
        gate, up = tl.split(tl.reshape(out, [TOKENS, OUTPUTS // 2, 2]))
        out = gated(gate, up, GATE)
    output = part * out.shape[1] + tl.arange(0, out.shape[1])
    at = (pair.to(tl.int64) * out_size)[:, None] + output[None, :]
    inside = real[:, None] & (output < out_size)[None, :]
    tl.store(out_ptr + at, out.to(out_ptr.dtype.element_ty), mask=inside)


def experts(*arguments: Any, tiles: GemmTiles, shares: int = 1) -> Tensor:
    group = partial(group_pairs, tile_size=tiles.tokens)
    steps = Steps(partial(_gemm, tiles=tiles), weighted_sum, group, activate)
    return run_steps(*arguments, steps=steps, shares=shares)


def _gemm(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    gate: Gate | None = None,
    *,
    pairs: int,
    order: Tensor | None,
    table: Tensor,
    tiles: GemmTiles,
) -> Tensor:
    n, arguments = weight.shape[1], product_arguments(x, weight, tiles)
    out = table.new_empty(pairs, n // 2 if gate else n, dtype=x.dtype)
    _experts_gemm[(len(table) * -(-n // tiles.outputs),)](
        out,
        table,
        order,
        bias,
        weight.shape[0],
        out.shape[1],
        arguments["weight_ptr"].stride(0),
        0 if (scales := arguments["weight_scales_ptr"]) is None else scales.stride(0),
        pairs // x.shape[0],
        gate,
        **arguments,
        **EARLY,
    )
    return out
