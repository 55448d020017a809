"""An exact top k, as a tournament. A program keeps the best k of a chunk, in their order, and the
next round takes the survivors as its row. A row that is down to one chunk has its result.
"""

import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.tiles import power_of_two

_LOWEST, _INFINITY = tl.constexpr(-(2**31)), tl.constexpr(0x7F800000)


@triton.jit
def _ordered(bits: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    """Integers that compare as the floats do, with one zero, and one NaN above all."""
    size = bits & 0x7FFFFFFF
    signed = tl.where(size > _INFINITY, _INFINITY + 1, tl.where(bits < 0, -size, size))
    return tl.where(is_real, signed, _LOWEST)


@triton.jit
def _bar(
    chunk_ptr: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What a winner must reach, found bit by bit, and how many that only equal it may win."""
    at = tl.arange(0, SIZE)
    # Whole vectors, which a row's width allows.
    values = _ordered(tl.load(chunk_ptr + at, at < tl.cdiv(count, 16) * 16), at < count)
    bar, bit = tl.full([], _LOWEST, tl.int32), tl.full([], 31, tl.int32)
    while (count > TOP_K) & (bit >= 0):
        trial = bar ^ (1 << bit)
        reach = tl.sum((values >= trial).to(tl.int32))
        bar, count = tl.where(reach < TOP_K, bar, trial), tl.where(reach < TOP_K, count, reach)
        bit -= 1
    return bar, TOP_K - tl.sum((values > bar).to(tl.int32))


@triton.jit(do_not_specialize=["rounds"], do_not_specialize_on_alignment=["lens_ptr", "out_ptr"])
def _top_k(
    source_ptr: tl.tensor,  # after the first round, a row's second half has the positions
    target_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.int64,
    rounds: int,  # so far
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    left = tl.load(lens_ptr + row)
    for _ in range(rounds):
        left = tl.where(left > CHUNK, left // CHUNK * TOP_K + tl.minimum(left % CHUNK, TOP_K), 0)
    count = tl.minimum(left - chunk * CHUNK, CHUNK)
    if count <= 0:
        return
    source, out = source_ptr + row * width + chunk * CHUNK, out_ptr + row * TOP_K
    target, lane = target_ptr + row * width + chunk * TOP_K, tl.arange(0, CHUNK // 8)
    if left <= TOP_K:
        tl.store(out + lane, tl.where(lane < left, lane, -1), lane < TOP_K)
        return
    if count <= CHUNK // 4:
        bar, ties = _bar(source, count, TOP_K, CHUNK // 4)
    else:
        bar, ties = _bar(source, count, TOP_K, CHUNK)
    before = 0  # those above the bar in its low half, and those at it in its high half
    for start in range(0, count, CHUNK // 8):
        at = tl.max_contiguous(start + lane, 1)  # the stores' layout, which saves trips to the LDS
        bits = tl.load(source + at, at < count)
        earlier = tl.load(source + width // 2 + at, at < tl.where(rounds > 0, count, 0))
        values = _ordered(bits, at < count)
        position = tl.where(rounds > 0, earlier, chunk * CHUNK + at)
        marks = tl.where(values == bar, 1 << 16, (values > bar).to(tl.int32))
        ahead = before + tl.cumsum(marks, 0) - marks
        place = (ahead & 0xFFFF) + tl.minimum(ahead >> 16, ties)
        wins = (at < count) & ((values > bar) | ((values == bar) & (ahead >> 16 < ties)))
        if left <= CHUNK:
            tl.store(out + place, position, wins)
        else:
            tl.store(target + place, bits, wins)
            tl.store(target + width // 2 + place, position, wins)
        before += tl.sum(marks)


def top_k(scores: Tensor, lens: Tensor, out: Tensor, *, wave_width: int) -> None:
    (count, k), left, rounds = out.shape, scores.shape[2], 0
    chunk, sides = 8 * max(32, power_of_two(k)), scores.view(out.dtype).unbind()
    while left:
        chunks = -(-left // chunk)
        _top_k[(count, chunks)](
            *(sides[rounds % 2], sides[1 - rounds % 2], lens, out, scores.shape[2], rounds),
            *(k, chunk),
            num_warps=max(1, chunk // 32 // wave_width),
        )
        left, rounds = chunks * k if chunks > 1 else 0, rounds + 1
