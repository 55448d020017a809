"""The inner loop of the dense GEMM and of the experts' GEMMs: one tile of x times weight^T.

Both operands may be 16-bit, both FP8, or the weight alone FP8 or packed, and widened on its way.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.encodings import fp8
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.encodings.coded import BITS
from vllm_rocm.kernels.encodings.fp8 import Scaled
from vllm_rocm.kernels.encodings.packed import Packed
from vllm_rocm.kernels.gemm_tiles import GemmTiles
from vllm_rocm.kernels.triton.fp8 import unscaled, widen, widened_once
from vllm_rocm.kernels.triton.packed import packed_product
from vllm_rocm.kernels.triton.target import finished, is_lean

_BLOCK = tl.constexpr(fp8.BLOCK)


@triton.jit
def product(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    factors_ptr: tl.tensor,  # None: the weight is not packed
    x_row: tl.tensor,  # [tokens]
    weight_row: tl.tensor,  # [outputs]
    start: tl.tensor,
    end: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    x_scales_stride: tl.tensor,
    weight_stride: tl.tensor,
    FORM: tl.constexpr,  # a `Form`
    IN_ONE_BLOCK: tl.constexpr,  # whether the weight's rows share their scales
) -> tl.tensor:
    """float32 [tokens, outputs], summed over the columns from `start` to `end`."""
    x, x_scales = x_ptr + x_row.to(tl.int64) * k, None
    if factors_ptr is not None:
        out = packed_product(
            x, weight_ptr, weight_scales_ptr, zeros_ptr, weight_row, start, end, n, FORM
        )
        out = tl.trans(out * tl.load(factors_ptr + weight_row)[:, None])
    else:
        weight, weight_scales = weight_ptr + weight_row.to(tl.int64) * weight_stride, None
        if x_scales_ptr is not None:
            x_scales = x_scales_ptr + x_row
        if weight_scales_ptr is not None:
            row = tl.min(weight_row, 0, keep_dims=True) if IN_ONE_BLOCK else weight_row
            groups = tl.cdiv(k, _BLOCK) if FORM.blockwise else 1
            weight_scales = weight_scales_ptr + row // FORM.block_rows * groups
        if FORM.weights_first:
            out = tl.trans(
                _accumulate(
                    weight, x, weight_scales, x_scales, 1, x_scales_stride, start, end, FORM
                )
            )
        else:
            out = _accumulate(
                x, weight, x_scales, weight_scales, x_scales_stride, 1, start, end, FORM
            )
    return out


@triton.jit
def _accumulate(
    a_rows: tl.tensor,
    b_rows: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    a_step: tl.tensor,  # from one block's scale to the next
    b_step: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    column = tl.arange(0, FORM.depth)
    a_at = a_rows[:, None] + (start + column)[None, :]
    b_at = b_rows[None, :] + (start + column)[:, None]
    out = tl.zeros([a_rows.shape[0], b_rows.shape[0]], tl.float32)
    a_cache: tl.constexpr = ".cg" if FORM.streams and FORM.weights_first else ""
    b_cache: tl.constexpr = ".cg" if FORM.streams and not FORM.weights_first else ""
    # With its stages named here, the loop fetches the scales ahead too.
    for first in tl.range(start, end, FORM.depth, num_stages=FORM.stages):
        if FORM.ragged:
            a = tl.load(a_at, (column < end - first)[None, :], 0.0, cache_modifier=a_cache)
            b = tl.load(b_at, (column < end - first)[:, None], 0.0, cache_modifier=b_cache)
        else:
            a, b = tl.load(a_at, cache_modifier=a_cache), tl.load(b_at, cache_modifier=b_cache)
        block = first // _BLOCK if FORM.blockwise else 0
        if b_scales is not None:
            a_scale = tl.load(a_scales + block * a_step)
            b_scale = tl.load(b_scales + block * b_step)
            out += tl.dot(a, b) * (a_scale[:, None] * b_scale[None, :])
        elif a_scales is not None and is_lean():  # scaled weights would need rounding
            a = unscaled(a, b.dtype, FORM.fnuz)
            if FORM.stages == 1:
                a = widened_once(a)
            a_scale = tl.load(a_scales + block * a_step)
            out += tl.dot(a, b, input_precision="ieee") * a_scale[:, None]
        else:
            if a_scales is not None:
                a_scale = tl.load(a_scales + block * a_step) * (0.5 if FORM.fnuz else 1.0)
                a = widen(a, a_scale[:, None]).to(b.dtype)
            out = tl.dot(a, b, out, input_precision="ieee")
            if a_scales is not None:
                out = finished(out)
        a_at += FORM.depth
        b_at += FORM.depth
    return out


class Form(NamedTuple):
    """What the loop is compiled for."""

    depth: int
    stages: int
    ragged: bool  # the depth does not divide k
    weights_first: bool
    streams: bool  # weights are loaded as not worth keeping in the caches
    blockwise: bool = False
    block_rows: int = 1
    fnuz: bool = False
    bits: int = 0  # of a packed weight, like the rest
    is_integer: bool = False
    group: int = 0


def product_arguments(x: Matrix, weight: Matrix, tiles: GemmTiles) -> dict[str, Any]:
    """Those that every kernel around `product` takes."""
    (x_values, x_scales), (n, k) = fp8.parts_of(x), weight.shape[-2:]
    assert x_values.is_contiguous()
    zeros = factors = None
    scales: Tensor | None
    if isinstance(weight, Packed):
        kind, factors = weight.encoding, weight.factors
        values, scales = weight.codes, _as_one_integer(weight.scales)
        zeros = None if weight.zeros is None else _as_one_integer(weight.zeros)
        assert values.is_contiguous()
        form = Form(fp8.BLOCK, tiles.stages, k % fp8.BLOCK > 0, True, tiles.streams)
        form = form._replace(
            fnuz=kind.fnuz,
            bits=BITS[kind.code],
            is_integer=kind.code.startswith("int"),
            group=kind.held_group,
        )
    else:
        values, scales = fp8.parts_of(weight)
        widens = scales is not None and x_scales is None
        # Matrix instructions take their first operand from registers, and in tall tiles.
        weights_first = widens or tiles.tokens < 64
        form = Form(tiles.depth, tiles.stages, k % tiles.depth > 0, weights_first, tiles.streams)
        if isinstance(weight, Scaled):
            fnuz = values.dtype == fp8.FNUZ
            form = form._replace(
                blockwise=weight.blockwise, block_rows=weight.block_rows, fnuz=fnuz
            )
        values = fp8.as_bytes(values) if widens else values
    return {
        "x_ptr": x_values,
        "x_scales_ptr": x_scales,
        "weight_ptr": values,
        "weight_scales_ptr": scales,
        "zeros_ptr": zeros,
        "factors_ptr": factors,
        "n": n,
        "k": k,
        "x_scales_stride": 0 if x_scales is None else x_scales.stride(1),
        "weight_stride": values.stride(-2),
        "FORM": form,
        "TOKENS": tiles.tokens,
        "OUTPUTS": tiles.outputs,
        "CHIPLETS": tiles.chiplets,
        **tiles.launch_options,
    }


def _as_one_integer(of_groups: Tensor) -> Tensor:
    """Triton fetches no load of under four bytes ahead."""
    is_short = of_groups.shape[-1] * of_groups.itemsize == 4
    return of_groups.view(torch.int32 if is_short else torch.int64)
