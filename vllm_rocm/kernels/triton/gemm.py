"""x times a weight. Where the tiles are too few to fill the card, k is split as well."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import Gate
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.encodings.fp8 import BLOCK, parts_of
from vllm_rocm.kernels.gemm_tiles import GemmTiles
from vllm_rocm.kernels.triton.activation import activate, gated
from vllm_rocm.kernels.triton.chiplets import banded
from vllm_rocm.kernels.triton.early import wait_for_inputs
from vllm_rocm.kernels.triton.product import product, product_arguments
from vllm_rocm.kernels.triton.weighted_sum import weighted_sum


@triton.jit(do_not_specialize=["biased", "tokens"])
def _gemm(
    out_ptr: tl.tensor,  # [tokens, splits, n]
    bias_ptr: tl.tensor,
    biased: int,  # outputs: all or none. As a constant, it would double what is compiled.
    tokens: int,
    split_depth: int,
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
    columns, split = tl.cdiv(n, OUTPUTS), tl.program_id(1)
    row, column = banded(tokens, TOKENS, columns, CHIPLETS)
    token, output = row * TOKENS + tl.arange(0, TOKENS), column * OUTPUTS + tl.arange(0, OUTPUTS)
    start, weight_row = split * split_depth, tl.minimum(output, n - 1)
    if GATE is not None:  # each gate beside its up projection
        weight_row = weight_row // 2 + weight_row % 2 * (n // 2)
    # Spare rows wrap around. If all read the last token, they would queue at its few cache lines.
    out = product(
        x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, zeros_ptr, factors_ptr,
        token % tokens, weight_row,
        start, tl.minimum(start + split_depth, k), n, k, x_scales_stride, weight_stride,
        FORM, FORM.block_rows >= OUTPUTS,
    )  # fmt: skip
    if GATE is None:
        bias = tl.load(bias_ptr + output, mask=output < tl.where(split == 0, biased, 0), other=0.0)
        out += bias.to(tl.float32)[None, :]
    else:
        gate, up = tl.split(tl.reshape(out, [TOKENS, OUTPUTS // 2, 2]))
        out, n = gated(gate, up, GATE), tl.multiple_of(n // 2, 8)
        output = column * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
    at = ((token.to(tl.int64) * tl.num_programs(1) + split) * n)[:, None] + output[None, :]
    real = (token < tokens)[:, None] & (output < n)[None, :]
    tl.store(out_ptr + at, out.to(out_ptr.dtype.element_ty), mask=real)


def linear(
    x: Matrix, weight: Matrix, bias: Tensor | None, *, tiles: GemmTiles, gate: Gate | None = None
) -> Tensor:
    tokens, (n, k) = x.shape[0], weight.shape
    split_depth = -(-k // (BLOCK * tiles.splits)) * BLOCK
    splits = -(-k // split_depth)
    out = parts = parts_of(x)[0].new_empty(tokens, n // 2 if gate else n, dtype=x.dtype)
    if splits > 1:
        parts = out.new_empty(tokens, splits, n, dtype=torch.float32)
    grid = (-(-tokens // tiles.tokens) * -(-n // tiles.outputs), splits)
    arguments = product_arguments(x, weight, tiles)
    biases = (out, 0) if bias is None else (bias, n)
    _gemm[grid](parts, *biases, tokens, split_depth, gate, **arguments)
    if splits > 1:
        weighted_sum(parts, None, out)
    return out


def gated_linear(x: Tensor, weight: Tensor, *, gate: Gate, tiles: GemmTiles) -> Matrix:
    if tiles.splits > 1:  # no program has a whole sum
        return activate(gate, linear(x, weight, None, tiles=tiles), None)
    return linear(x, weight, None, tiles=tiles, gate=gate)
