"""The experts of a layer as two grouped GEMMs and a sum. The host never learns the routes."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.arguments import PLAIN_EXPERTS, ExpertParams, Gate, Routes
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.encodings.fp8 import Scaled
from vllm_rocm.kernels.gemm_tiles import EXPERTS_SCRATCH_BYTES, GemmTiles, most_ungrouped_tokens
from vllm_rocm.kernels.triton.activation import activate, gated, quantize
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
    out = product(
        x_ptr, x_scales_ptr, weight_ptr + expert.to(tl.int64) * expert_stride, weight_scales_ptr,
        pair // PAIRS_PER_ROW, row, 0, k, k, x_scales_stride, weight_stride,
        FORM, FORM.block_rows >= OUTPUTS and GATE is None,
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


def experts(
    x: Tensor,
    routes: Routes,
    gate_up: Matrix,
    down: Matrix,
    fp8: Fp8Config | None,
    params: ExpertParams = PLAIN_EXPERTS,
    *,
    tiles: GemmTiles,
    shares: int = 1,
) -> Tensor:
    """The weights are one of `shares` equal parts of the experts that routes choose from."""
    (tokens, top_k), (count, hidden, inner) = routes[0].shape, down.shape
    grouped = tokens > most_ungrouped_tokens(count * shares, top_k)
    token_bytes = top_k * (hidden + inner * (3 if fp8 else 1)) * x.itemsize
    # Equal chunks, each a multiple of 16 tokens so that its pointers stay aligned.
    chunks = -(-tokens * token_bytes // EXPERTS_SCRATCH_BYTES)
    step, out = -(-tokens // (16 * chunks)) * 16, torch.empty_like(x)
    for first in range(0, tokens, step):
        part, ids, weights, target = (t[first : first + step] for t in (x, *routes, out))
        order, table = group_pairs(ids, count, tiles.tokens) if grouped else (None, ids.view(-1))
        gemm = partial(_gemm, pairs=ids.numel(), order=order, table=table, tiles=tiles)
        if fp8:  # a group of 128 would span several tiles, so the activation quantizes apart
            both = gemm(quantize(part, fp8), gate_up, params.gate_up_bias)
            activated = activate(params.gate, both, fp8)
            del both
        else:
            activated = gemm(part, gate_up, params.gate_up_bias, params.gate)
        results = gemm(activated, down, params.down_bias)
        weighted_sum(results.view(-1, top_k, hidden), weights, target)
        del activated, results
    return out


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
        weight.scales.stride(0) if isinstance(weight, Scaled) else 0,
        pairs // x.shape[0],
        gate,
        **arguments,
        **EARLY,
    )
    return out
