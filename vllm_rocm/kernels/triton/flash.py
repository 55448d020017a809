"""The inner loop of both attention kernels: online softmax over a range of paged keys."""

import triton
import triton.language as tl

from vllm_rocm.kernels.triton.fp8 import widen

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts finite: with -inf, a row that sees no key of a tile would give NaN.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def attend(
    query: tl.tensor,  # [rows, DIMS]
    position: tl.tensor,  # [rows]
    slope: tl.tensor,  # [rows], or None
    top: tl.tensor,  # [rows], the largest score so far, in base 2
    total: tl.tensor,  # [rows], the sum of 2 ** (score - top)
    out: tl.tensor,  # [rows, DIMS], the values weighted likewise
    keys_ptr: tl.tensor,  # at this KV head
    values_ptr: tl.tensor,
    blocks_ptr: tl.tensor,  # at this sequence
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    FNUZ: tl.constexpr,
    MASKED: tl.constexpr,  # False: the range is whole tiles, and every row sees all of it
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    dim = tl.arange(0, query.shape[1])[None, :]
    for tile in range(start, end, KEYS):
        key_position = tile + tl.arange(0, KEYS)
        # Past the end, the last key is loaded again: what lies there may be NaN, and 0 * NaN too.
        loaded = tl.minimum(key_position, end - 1) if MASKED else key_position
        block = tl.load(blocks_ptr + loaded // BLOCK_SIZE).to(tl.int64)
        at = (block * (KV_HEADS * BLOCK_SIZE * SIZE) + loaded % BLOCK_SIZE * SIZE)[:, None] + dim
        key = _load(keys_ptr + at, dim, SIZE)
        if key.dtype == tl.int8:  # unscaled: the callers fold the scales in
            nan = key == -128 if FNUZ else (key & 0x7F) == 0x7F  # it must still fail the request
            key = tl.where(nan, float("nan"), widen(key, 1.0)).to(query.dtype)
        score = tl.dot(query, tl.trans(key), input_precision="ieee")
        factor = scale * LOG2_E
        if MASKED or slope is not None:
            distance = key_position[None, :] - position[:, None]
            if slope is not None:
                score += (slope / scale)[:, None] * distance.to(tl.float32)
            visible = (distance <= 0) & (key_position < end)[None, :]
            if WINDOW > 0:
                visible &= distance > -WINDOW
            score = tl.where(visible, score, float("-inf"))
        new_top = tl.maximum(top, tl.max(score, 1) * factor)
        weight = tl.exp2(score * factor - new_top[:, None])
        fade = tl.exp2(top - new_top)
        total = total * fade + tl.sum(weight, 1)
        value = _load(values_ptr + at, dim, SIZE)
        if value.dtype == tl.int8:
            value = widen(value, 1.0).to(query.dtype)
        out = tl.dot(weight.to(value.dtype), value, out * fade[:, None], input_precision="ieee")
        top = new_top
    return top, total, out


@triton.jit
def _load(pointers: tl.tensor, dim: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    if dim.shape[1] == SIZE:
        loaded = tl.load(pointers)
    else:
        loaded = tl.load(pointers, mask=dim < SIZE, other=0.0)
    return loaded
