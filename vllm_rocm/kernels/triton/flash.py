"""The inner loop of both attention kernels: online softmax over a range of paged keys."""

import triton
import triton.language as tl

from vllm_rocm.kernels.triton.activation import tanh
from vllm_rocm.kernels.triton.fp8 import unscaled, widen, widened_once
from vllm_rocm.kernels.triton.target import converts_fp8, flushes_halves, is_lean, is_rdna3

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts finite: with -inf, a row that sees no key of a tile would give NaN.
LOWEST = tl.constexpr(-1e30)


@triton.constexpr_function
def lift(dtype: tl.dtype) -> float:
    """The power of 2 that keeps small weights from being flushed, and a weight of 1 finite.

    In a long context, the many small ones may add up to most of the result.
    """
    return 15.0 if flushes_halves() and dtype == tl.float16 else 0.0


@triton.jit
def queries_at(
    rows_ptr: tl.tensor, SIZE: tl.constexpr, DIMS: tl.constexpr, SCORE_DIMS: tl.constexpr
) -> tl.tensor:
    """For `attend`: [rows, DIMS], or the pointers [rows, 1] if it is to load them in runs."""
    query = rows_ptr[:, None]
    if SCORE_DIMS == 0:
        dim = tl.arange(0, DIMS)[None, :]
        query = load_dims(query + dim, dim, SIZE)
    return query


@triton.jit
def attend(
    query: tl.tensor,  # from `queries_at`
    position: tl.tensor,  # [rows]
    slope: tl.tensor,  # [rows], or None
    top: tl.tensor,  # [rows], the largest score so far, in base 2
    total: tl.tensor,  # [rows], the sum of 2 ** (score - top)
    out: tl.tensor,  # [rows, dims], the values weighted likewise
    dim: tl.tensor,  # [1, dims], those of `out`
    keys_ptr: tl.tensor,  # at this KV head
    values_ptr: tl.tensor,
    blocks_ptr: tl.tensor,  # at this sequence
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,  # or None
    block_stride: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    SCORE_DIMS: tl.constexpr,
    FNUZ: tl.constexpr,
    MASKED: tl.constexpr,  # False: the range is whole tiles, and every row sees all of it
    # For few rows. Triton deals rows to its warps, so these would all repeat the same work.
    TRANSPOSED: tl.constexpr = False,
    gap_from: tl.tensor = None,  # whole tiles of the range that are left out
    gap_len: tl.tensor = None,
    ahead: tl.tensor = None,  # [rows], how many later keys each one sees
    IS_RARE: tl.constexpr = False,  # and so not worth the code that fetches ahead
    KEEPS_TOP: tl.constexpr = False,  # weights may then exceed 1, and the caller sees to overflow
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    dtype: tl.constexpr = query.dtype.element_ty if SCORE_DIMS else query.dtype
    if FNUZ and is_lean():  # the callers' scales are for bytes read as e4m3fn, at twice their worth
        scale, out = scale * 2, out * 0.5
    if TRANSPOSED:  # a row's keys lie in several warps, which add them up only once
        total = tl.broadcast_to(total[:, None] / KEYS, [query.shape[0], KEYS])
    gain: tl.constexpr = 2.0 ** lift(dtype)
    if gain > 1:
        out *= gain
    widens: tl.constexpr = is_lean() and keys_ptr.dtype.element_ty == tl.int8
    stop = end if gap_len is None else end - gap_len
    stages: tl.constexpr = 1 if widens or IS_RARE else None  # see `widened_once`
    for tile in tl.range(start, stop, KEYS, num_stages=stages):
        key_position = tile + tl.arange(0, KEYS)
        if gap_len is not None:
            key_position += tl.where(tile < gap_from, 0, gap_len)
        # Past the end, the last key is loaded again: what lies there may be NaN, and 0 * NaN too.
        loaded = tl.minimum(key_position, end - 1) if MASKED else key_position
        if is_lean():  # unsigned, it is divided by a shift alone
            loaded = loaded.to(tl.uint32)
        # Of two unsigned words, the product takes one instruction.
        block = tl.load(blocks_ptr + loaded // BLOCK_SIZE).to(tl.uint32).to(tl.int64)
        at = (block * block_stride.to(tl.uint32) + loaded % BLOCK_SIZE * SIZE)[:, None]
        score = _scores(query, keys_ptr, at, SIZE, SCORE_DIMS, FNUZ, TRANSPOSED)
        factor = scale * LOG2_E
        if cap is not None:
            score = tanh(score * (scale / cap)) * (cap / scale)
        if slope is not None:
            distance = key_position[None, :] - position[:, None]
            score += (slope / scale)[:, None] * distance.to(tl.float32)
        if MASKED:
            visible = _visible(key_position, position, ahead, end, WINDOW)
            score = tl.where(visible, score, float("-inf"))
        if not KEEPS_TOP:
            new_top = tl.maximum(top, tl.max(score, 1) * factor)
            fade, top = tl.exp2(top - new_top), new_top
            total *= fade[:, None] if TRANSPOSED else fade
        weight = tl.exp2(score * factor - top[:, None])
        total += weight if TRANSPOSED else tl.sum(weight, 1)
        value = load_dims(values_ptr + (at + dim), dim, SIZE)
        if widens:
            value = widened_once(unscaled(value, dtype, FNUZ))
        elif value.dtype == tl.int8:
            value = widen(value, 1.0).to(dtype)
        if gain > 1:
            weight *= gain
        if not KEEPS_TOP:
            out *= fade[:, None]
        out = dot(weight.to(value.dtype), value, out, TRANSPOSED)
    if TRANSPOSED:
        total = tl.sum(total, 1)
    if gain > 1:
        out *= 1 / gain
    if FNUZ and is_lean():
        out *= 2
    return top, total, out


@triton.jit
def _visible(
    key: tl.tensor, position: tl.tensor, ahead: tl.tensor, end: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    """[rows, keys]. Bounds for each row save instructions, but RDNA 3 has no registers for them."""
    if is_rdna3():
        distance = key[None, :] - position[:, None]
        if ahead is None:
            visible = (distance <= 0) & (key < end)[None, :]
        else:
            visible = distance <= ahead[:, None]
        if WINDOW > 0:
            visible &= distance > -WINDOW
    else:
        last = tl.minimum(position, end - 1) if ahead is None else position + ahead
        visible = key[None, :] <= last[:, None]
        if WINDOW > 0:
            visible &= key[None, :] > (position - WINDOW)[:, None]
    return visible


@triton.jit
def _scores(
    query: tl.tensor,
    keys_ptr: tl.tensor,
    at: tl.tensor,  # [keys, 1]
    SIZE: tl.constexpr,
    SCORE_DIMS: tl.constexpr,
    FNUZ: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if SCORE_DIMS:
        score = tl.zeros([query.shape[0], at.shape[0]], tl.float32)
        for first in range(0, SIZE, SCORE_DIMS):  # unrolled, all runs would be loaded at once
            dim = first + tl.arange(0, SCORE_DIMS)[None, :]
            run = load_dims(query + dim, dim, SIZE)
            key = load_keys(keys_ptr + (at + dim), dim, run.dtype, SIZE, FNUZ)
            score = dot(run, tl.trans(key), score, TRANSPOSED)
    else:
        dim = tl.arange(0, query.shape[1])[None, :]
        key = load_keys(keys_ptr + (at + dim), dim, query.dtype, SIZE, FNUZ)
        score = dot(query, tl.trans(key), None, TRANSPOSED)
    return score


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, onto: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    if TRANSPOSED:
        turned = None if onto is None else tl.trans(onto)
        out = tl.trans(tl.dot(tl.trans(b), tl.trans(a), turned, input_precision="ieee"))
    else:
        out = tl.dot(a, b, onto, input_precision="ieee")
    return out


@triton.jit
def load_keys(
    pointers: tl.tensor, dim: tl.tensor, dtype: tl.constexpr, SIZE: tl.constexpr, FNUZ: tl.constexpr
) -> tl.tensor:
    key = load_dims(pointers, dim, SIZE)
    if key.dtype == tl.int8:  # unscaled: the callers fold the scales in
        key = _widened_keys(key, dim, dtype, FNUZ)
    return key


@triton.jit
def true_scale(scale: float, FNUZ: tl.constexpr) -> float:
    """For what `load_keys` returns, which outside AMD's branches takes every byte for e4m3fn."""
    return scale * 0.5 if FNUZ and not is_lean() else scale


@triton.jit
def _widened_keys(
    byte: tl.tensor, dim: tl.tensor, dtype: tl.constexpr, FNUZ: tl.constexpr
) -> tl.tensor:
    """NaN must still fail the request. A key that has one has nothing else, so a sample tells."""
    nan = byte == -128 if FNUZ else (byte & 0x7F) == 0x7F
    if is_lean():
        key = unscaled(byte, dtype, FNUZ)
        if not converts_fp8(FNUZ):
            key = tl.where(nan & (dim % 16 == 0), float("nan"), key)
        key = widened_once(key)
    else:
        key = tl.where(nan, float("nan"), widen(byte, 1.0)).to(dtype)
    return key


@triton.jit
def load_dims(pointers: tl.tensor, dim: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    if SIZE // dim.shape[1] * dim.shape[1] == SIZE:  # the interpreter has no % for these
        loaded = tl.load(pointers)
    else:
        loaded = tl.load(pointers, mask=dim < SIZE, other=0.0)
    return loaded
