"""Turns the queries of compressed attention, and makes and caches its entries."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import Angles
from vllm_rocm.kernels.compressed import CompressArguments
from vllm_rocm.kernels.encodings import fp8
from vllm_rocm.kernels.tiles import power_of_two
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs
from vllm_rocm.kernels.triton.flash import LOWEST
from vllm_rocm.kernels.triton.fp8 import narrow
from vllm_rocm.kernels.triton.pointers import of_any_size

_AT_ONCE = 4096  # numbers of a program


@triton.jit
def _turned(
    x: tl.tensor,  # float32 [rows, dims]
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    token: tl.tensor,
    SIZE: tl.constexpr,
    ANGLES: tl.constexpr,
    SIGN: tl.constexpr,
) -> tl.tensor:
    angle = tl.arange(0, x.shape[1] // 2)[None, :] - (SIZE // 2 - ANGLES)
    turns, at = (angle >= 0) & (angle < ANGLES), token * ANGLES + angle
    cos, sin = tl.load(cos_ptr + at, turns, 1.0), tl.load(sin_ptr + at, turns, 0.0) * SIGN
    even, odd = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape)


@triton.jit
def _turn_heads(
    x_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    eps: float | None,
    token_stride: int,
    head_stride: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ANGLES: tl.constexpr,
    SIGN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, dim = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    x_ptr, inside = x_ptr + token * token_stride + head * head_stride, (head < HEADS) & (dim < SIZE)
    x = tl.load(x_ptr + dim, inside, 0.0).to(tl.float32)
    if eps is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
    x = _turned(x, cos_ptr, sin_ptr, token, SIZE, ANGLES, SIGN)
    tl.debug_barrier()  # several waves may have read the same numbers
    tl.store(x_ptr + dim, x, inside)


def turn_heads(x: Tensor, angles: Angles, eps: float | None, sign: int) -> None:
    turning = 2 * angles.cos.shape[1]
    tokens, heads, size = (x := x[..., -turning:] if eps is None else x).shape
    rows = power_of_two(min(heads, -(-_AT_ONCE // size)))
    sizes = heads, size, turning // 2, sign, rows
    _turn_heads[tokens, -(-heads // rows)](x, *angles[:2], eps, *x.stride()[:2], *sizes, **EARLY)


@triton.jit(do_not_specialize_on_alignment=["places_ptr"])
def _keep_inputs(
    x_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    places_ptr: tl.tensor,
    x_stride: int,
    half_stride: tl.int64,
    block_stride: int,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, half = tl.program_id(0).to(tl.int64), tl.program_id(1)
    place, dim = tl.load(places_ptr + token), tl.arange(0, triton.next_power_of_2(WIDTH))
    x = tl.load(x_ptr + token * x_stride + half * WIDTH + dim, dim < WIDTH)
    at = half * half_stride + place // BLOCK_SIZE * block_stride + place % BLOCK_SIZE * WIDTH
    tl.store(kept_ptr + at + dim, x, dim < WIDTH)


@triton.jit(do_not_specialize_on_alignment=["places_ptr"])
def _compress(
    x_ptr: tl.tensor,  # the step's tokens, or with a bias their cache
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    places_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    table_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    eps: float,
    scale: float,
    x_stride: tl.int64,  # to the next token, or to the gates
    x_block_stride: int,
    table_stride: int,
    half_stride: tl.int64,
    block_stride: int,
    SIZE: tl.constexpr,
    ANGLES: tl.constexpr,
    EVERY: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    FNUZ: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, dim = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    if bias_ptr is None:
        x = tl.load(x_ptr + token * x_stride + dim, dim < SIZE, 0.0).to(tl.float32)
    else:
        length, width = tl.load(lens_ptr + token), SPAN // EVERY * SIZE
        if length % EVERY != 0:
            return
        table_ptr += tl.load(slots_ptr + token).to(tl.int64) * table_stride
        top = tl.full(dim.shape, LOWEST, tl.float32)
        total, x = tl.zeros_like(top), tl.zeros_like(top)
        for first in range(0, SPAN, ROWS):
            nth = first + tl.arange(0, ROWS)[:, None]
            position, column = tl.maximum(length - SPAN + nth, 0), nth // EVERY * SIZE + dim
            block = tl.load(table_ptr + position // BLOCK_SIZE).to(tl.int64)
            values = x_ptr + block * x_block_stride + position % BLOCK_SIZE * width + column
            gate = tl.load(values + x_stride, dim < SIZE, 0.0).to(tl.float32)
            gate += tl.load(bias_ptr + nth % EVERY * width + column, dim < SIZE, 0.0)
            gate = tl.where(length + nth >= SPAN, gate, float("-inf"))
            new_top = tl.maximum(top, tl.max(gate, 0, keep_dims=True))
            share, fade, top = tl.exp(gate - new_top), tl.exp(top - new_top), new_top
            total = total * fade + tl.sum(share, 0, keep_dims=True)
            x = x * fade + tl.sum(share * tl.load(values, dim < SIZE, 0.0), 0, keep_dims=True)
        x /= total
    x *= tl.rsqrt(tl.sum(x * x) / SIZE + eps) * tl.load(weight_ptr + dim, dim < SIZE, 0.0)
    x = _turned(x, cos_ptr, sin_ptr, token, SIZE, ANGLES, 1)
    if cache_ptr.dtype.element_ty == tl.int8:
        x = narrow(x / scale, FNUZ)
    half: tl.constexpr = SIZE // 2
    place = tl.load(places_ptr + token)
    row = cache_ptr + place // BLOCK_SIZE * block_stride + place % BLOCK_SIZE // EVERY * half
    tl.store(row + dim // half * half_stride + dim % half, x, dim < SIZE)


def compress(*arguments: Any) -> None:
    given = CompressArguments(*arguments)
    x, angles, cache, places, block_size, pooling, kept, kept_places, table, slots, lens = given
    source, strides, size = x, (x.stride(0), 0, 0), len(pooling.weight)
    if kept is not None and table is not None:
        sizes = x.stride(0), *kept.stride()[:2], kept.shape[4], block_size
        _keep_inputs[len(x), 2](x, source := of_any_size(kept), kept_places, *sizes, **EARLY)
        strides, table = (kept.stride(0), kept.stride(1), table.stride(0)), of_any_size(table)
    rows = min(pooling.span, max(1, _AT_ONCE // power_of_two(size)))
    _compress[(len(x),)](
        *(source, *angles[:2], of_any_size(fp8.as_bytes(cache)), places),
        *(pooling.weight, pooling.bias, table, slots, lens, pooling.eps, pooling.cache_scale),
        *(*strides, *cache.stride()[:2], size, angles.cos.shape[1]),
        *(pooling.every, pooling.span, rows, block_size, cache.dtype == fp8.FNUZ),
        **EARLY,
    )
