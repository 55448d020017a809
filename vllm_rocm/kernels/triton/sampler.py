"""The reference sampler as one kernel: a program a row, no sort, nothing read by the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels import arguments
from vllm_rocm.kernels.arguments import Setting
from vllm_rocm.kernels.tiles import power_of_two
from vllm_rocm.kernels.triton.pointers import of_any_size

_BLOCK = 8192
_INF = tl.constexpr(float("inf"))
_NO_TOKEN = tl.constexpr(arguments.NO_TOKEN)
_TEMPERATURE = tl.constexpr(Setting.TEMPERATURE.value)
_TOP_P = tl.constexpr(Setting.TOP_P.value)
_MIN_P = tl.constexpr(Setting.MIN_P.value)
_TOP_K = tl.constexpr(Setting.TOP_K.value)
_SEED_LOW = tl.constexpr(Setting.SEED_LOW.value)
_SEED_HIGH = tl.constexpr(Setting.SEED_HIGH.value)


@triton.jit
def _load(row_ptr: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row_ptr + token, mask=token < VOCAB, other=-_INF).to(tl.float32)


@triton.jit
def _best(score: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest score, and the lowest token that has it."""
    top = tl.max(score)
    return top, tl.min(tl.where(score == top, token, VOCAB - 1))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _exponential(token: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(token.to(tl.uint32) + first) ^ second) >> 1
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return tl.where(u < 2.0**-6, u * (1 + u * (0.5 + u * (1 / 3))), -tl.log(1 - u))


@triton.jit
def _mass(x: tl.tensor, filters: tl.tuple) -> tl.tensor:
    """In proportion to the probability, before top-p."""
    top, sharpness, floor, log_min_p = filters
    scaled = (x - top) * sharpness
    return tl.where((x >= floor) & (scaled >= log_min_p), tl.exp(scaled), 0.0)


@triton.jit
def _is_outside(
    row_ptr: tl.tensor,
    logit: tl.tensor,
    top_p: tl.tensor,
    filters: tl.tuple,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Whether the likelier tokens fill the nucleus."""
    total, likelier = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for base in range(0, VOCAB, BLOCK):
        x = _load(row_ptr, base + tl.arange(0, BLOCK), VOCAB)
        mass = _mass(x, filters)
        total += mass
        likelier += tl.where(x > logit, mass, 0.0)
    return tl.sum(likelier) >= top_p * tl.sum(total)


@triton.jit
def _kth_largest(
    row_ptr: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Bisection, in which both ends snap to logits of the row, so it ends exactly and soon."""
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot < high, tl.maximum(pivot, low), low)
        count = tl.zeros([BLOCK], tl.int32)
        above, below = tl.full([BLOCK], _INF, tl.float32), tl.full([BLOCK], -_INF, tl.float32)
        for base in range(0, VOCAB, BLOCK):
            x = _load(row_ptr, base + tl.arange(0, BLOCK), VOCAB)
            count += (x > pivot).to(tl.int32)
            above = tl.minimum(above, tl.where(x > pivot, x, _INF))
            below = tl.maximum(below, tl.where(x > pivot, -_INF, x))
        larger = tl.sum(count)
        low = tl.where(larger >= k, tl.min(above), low)
        high = tl.where(larger < k, tl.max(below), tl.where(larger == k, low, high))
    return low


@triton.jit
def _sample(
    logits_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    logits_stride: int,
    settings_stride: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    row_ptr = logits_ptr + row.to(tl.int64) * logits_stride
    settings_ptr += tl.load(slots_ptr + row).to(tl.int64) * settings_stride
    temperature = tl.load(settings_ptr + _TEMPERATURE).to(tl.float32, bitcast=True)
    lane = tl.arange(0, BLOCK)

    tops, tokens = tl.full([BLOCK], -_INF, tl.float32), tl.zeros([BLOCK], tl.int32)
    lows = tl.full([BLOCK], _INF, tl.float32)
    for base in range(0, VOCAB, BLOCK):
        x = _load(row_ptr, base + lane, VOCAB)
        x = tl.where(x == x, x, _INF)  # a maximum would pass over NaN
        tokens = tl.where(x > tops, base + lane, tokens)
        tops = tl.maximum(tops, x)
        lows = tl.minimum(lows, tl.where(x > -_INF, x, _INF))
    top, winner = _best(tops, tokens, VOCAB)

    if tl.abs(top) == _INF:
        winner = tl.full([], _NO_TOKEN, tl.int32)
    elif temperature > 0:
        top_p = tl.load(settings_ptr + _TOP_P).to(tl.float32, bitcast=True)
        log_min_p = tl.log(tl.load(settings_ptr + _MIN_P).to(tl.float32, bitcast=True))
        top_k = tl.load(settings_ptr + _TOP_K)
        position = tl.load(positions_ptr + row).to(tl.uint32)
        first = _mix(tl.load(settings_ptr + _SEED_LOW).to(tl.uint32) + _mix(position))
        second = _mix(tl.load(settings_ptr + _SEED_HIGH).to(tl.uint32) + _mix(first ^ 0xFFFFFFFF))
        floor = tl.min(lows)
        if top_k > 0:
            floor = _kth_largest(row_ptr, top_k, floor, top, VOCAB, BLOCK)

        filters = (top, 1 / temperature, floor, log_min_p)
        rejected = tl.full([], -_INF, tl.float32)  # no logit at or below this is in the nucleus
        outside = temperature > 0
        while outside:
            # Mass over exponential noise ranks like the reference's sum, with one logarithm less.
            scores, seconds = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
            tokens = tl.zeros([BLOCK], tl.int32)
            for base in range(0, VOCAB, BLOCK):
                x = _load(row_ptr, base + lane, VOCAB)
                mass = tl.where(x > rejected, _mass(x, filters), 0.0)
                score = mass / _exponential(base + lane, first, second)
                seconds = tl.maximum(seconds, tl.minimum(score, scores))
                tokens = tl.where(score > scores, base + lane, tokens)
                scores = tl.maximum(scores, score)
            # The next winner is among the lanes' best, unless a rejected one may hide a better.
            known = outside
            while outside & known:
                left = tl.load(row_ptr + tokens).to(tl.float32) > rejected
                best, winner = _best(tl.where(left, scores, 0.0), tokens, VOCAB)
                known = best > tl.max(tl.where(left, 0.0, seconds))
                if known:
                    rejected = tl.load(row_ptr + winner).to(tl.float32)
                    outside = (top_p < 1) & (rejected < top)
                    if outside:
                        outside = _is_outside(row_ptr, rejected, top_p, filters, VOCAB, BLOCK)
    tl.store(out_ptr + row, winner)


def sample(logits: Tensor, settings: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    block = min(_BLOCK, power_of_two(vocab_size))
    _sample[(rows,)](
        logits,
        of_any_size(settings),
        slots,
        positions,
        out,
        logits.stride(0),
        settings.stride(0),
        VOCAB=vocab_size,
        BLOCK=block,
        num_warps=max(1, block // 512),
        num_stages=1,
    )
    return out
