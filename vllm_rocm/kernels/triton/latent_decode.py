"""Attention of one token a row over latents: a program for each part and some heads, then a merge.

A latent is both key and value. Keys are the rows of the products, unless there are enough heads
to give all warps work.
"""

from typing import Any

import triton
import triton.language as tl

from vllm_rocm.kernels.decode_split import PART_FIELDS
from vllm_rocm.kernels.encodings import fp8
from vllm_rocm.kernels.latents import DecodeArguments
from vllm_rocm.kernels.tiles import Tiles, padded
from vllm_rocm.kernels.triton.decode_attention import merge_parts
from vllm_rocm.kernels.triton.flash import (
    LOG2_E,
    LOWEST,
    dot,
    lift,
    load_dims,
    load_keys,
    true_scale,
)
from vllm_rocm.kernels.triton.pointers import of_any_size
from vllm_rocm.kernels.triton.target import is_lean

_PART_FIELDS = tl.constexpr(PART_FIELDS)


@triton.jit
def _scored_in_runs(
    rows: tl.tensor,
    query: tl.tensor,
    score: tl.tensor,
    FIRST: tl.constexpr,
    DIMS: tl.constexpr,
    RUN: tl.constexpr,
    HALF: tl.constexpr,
    FNUZ: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """So many dimensions of the latents, and `score` plus theirs. Joining only names registers."""
    if DIMS <= RUN:
        run = FIRST + tl.arange(0, DIMS)[None, :]
        asked = tl.trans(load_dims(query + run, run, HALF))
        latents = load_keys(rows + run, run, asked.dtype, HALF, FNUZ)
        score = dot(latents, asked, score, False)
    else:
        each: tl.constexpr = DIMS // 2
        low, score = _scored_in_runs(rows, query, score, FIRST, each, RUN, HALF, FNUZ)
        high, score = _scored_in_runs(rows, query, score, FIRST + each, each, RUN, HALF, FNUZ)
        latents = tl.join(low, high).permute(0, 2, 1).reshape(low.shape[0], DIMS)
    return latents, score


@triton.jit
def attend_latents(
    sums: tl.tuple,  # the largest score, and the weights and both halves of the latents added up
    query: tl.tensor,  # pointers [heads, 1]
    queries: tl.tuple,  # its halves, [dims, heads], unless they are loaded in runs of SCORE_DIMS
    turns: tl.tuple,  # likewise of its turned part, if there are ANGLES
    paged: tl.tuple,
    chosen_ptr: tl.tensor,  # or None
    start: tl.tensor,
    end: tl.tensor,
    factor: float,
    key_gain: float,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STEP: tl.constexpr,  # one block in so many has latents
    SCORE_DIMS: tl.constexpr,
    FNUZ: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    top, total, low, high = sums
    cache_ptr, blocks_ptr, half_stride, block_stride = paged
    dtype: tl.constexpr = query.dtype.element_ty
    KEYS: tl.constexpr = total.shape[0]
    DIMS: tl.constexpr = low.shape[0]
    dim = tl.arange(0, DIMS)[None, :]
    widens: tl.constexpr = is_lean() and cache_ptr.dtype.element_ty == tl.int8
    # With heads as rows, a lane holds one head's scores, and finds their maximum almost alone.
    # Triton then shares out the keys too, but only if the scores come from a loop of their own.
    by_head: tl.constexpr = SCORE_DIMS > 0 and total.shape[1] > 16
    keeps_runs: tl.constexpr = SCORE_DIMS > 0 and widens and not by_head  # to widen them only once
    stages: tl.constexpr = 1 if widens else None
    for tile in tl.range(start, end, KEYS, num_stages=stages, disable_licm=keeps_runs):
        key = tile + tl.arange(0, KEYS)
        position = tl.minimum(key, end - 1)  # what lies past the end may be NaN
        if chosen_ptr is not None:
            position = tl.load(chosen_ptr + position)
        position = position.to(tl.uint32)
        block = tl.load(blocks_ptr + (position // BLOCK_SIZE * STEP + (STEP - 1)))
        at = block.to(tl.uint32).to(tl.int64) * block_stride.to(tl.uint32)
        first = cache_ptr + (at + position % BLOCK_SIZE * (HALF + ANGLES))[:, None]
        rows = first, first + half_stride
        if SCORE_DIMS == 0:
            latents = [load_keys(each + dim, dim, dtype, HALF, FNUZ) for each in rows]
        score = tl.zeros(total.shape, tl.float32)
        if ANGLES:
            turn = tl.arange(0, turns[0].shape[0])[None, :]
            keys = [load_keys(each + HALF + turn, turn, dtype, ANGLES, FNUZ) for each in rows]
            score = dot(keys[1], turns[1], dot(keys[0], turns[0], None, by_head), by_head)
            if cache_ptr.dtype.element_ty == tl.int8:
                score *= key_gain
        if keeps_runs:
            latents = []
            for half in tl.static_range(2):
                kept, score = _scored_in_runs(
                    rows[half], query + half * HALF, score, 0, DIMS, SCORE_DIMS, HALF, FNUZ
                )
                latents += [kept]
        elif SCORE_DIMS:  # whole queries would not fit in registers, so latents are loaded twice
            for base in range(0, HALF, SCORE_DIMS):
                run = base + tl.arange(0, SCORE_DIMS)[None, :]
                for half in tl.static_range(2):
                    asked = tl.trans(load_dims(query + half * HALF + run, run, HALF))
                    loaded = load_keys(rows[half] + run, run, dtype, HALF, FNUZ)
                    score = dot(loaded, asked, score, by_head)
            latents = [load_keys(each + dim, dim, dtype, HALF, FNUZ) for each in rows]
        else:
            score = dot(latents[1], queries[1], dot(latents[0], queries[0], score, False), False)
        score = tl.where((key < end)[:, None], score * factor, float("-inf"))
        new_top = tl.maximum(top, tl.max(score, 0) - lift(dtype))
        weight, fade = tl.exp2(score - new_top), tl.exp2(top - new_top)
        top, total = new_top, total * fade + weight
        low = dot(tl.trans(latents[0]), weight.to(dtype), low * fade, by_head)
        high = dot(tl.trans(latents[1]), weight.to(dtype), high * fade, by_head)
    return top, total, low, high


@triton.jit
def store_part(
    sums: tl.tuple,
    scale: float,
    outputs: tl.tuple,  # for a row's only part, and for one of several with its weight
    head: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    top, total, low, high = sums
    out_ptr, partial_ptr, log_total_ptr = outputs
    total, dim = tl.sum(total, 0), tl.arange(0, low.shape[0])[None, :]
    total = tl.where(total == 0, 1.0, total)  # an empty part is zeros of no weight
    at, real = head[:, None] * (2 * HALF) + dim, (head < HEADS)[:, None] & (dim < HALF)
    for half in tl.static_range(2):
        out = tl.trans((high if half else low) * (scale / total))
        if count == 1:
            tl.store(out_ptr + half * HALF + at, out, mask=real)
        else:
            tl.store(partial_ptr + half * HALF + at, out, mask=real)
    if count > 1:
        tl.store(log_total_ptr + head, top + tl.log2(total), mask=head < HEADS)


@triton.jit(do_not_specialize_on_alignment=["chosen_ptr"])
def _latent_decode(
    query_ptr: tl.tensor,
    turned_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    scale: float,
    latent_scale: float,
    key_scale: float,
    query_stride: int,
    query_head_stride: int,
    turned_stride: int,
    turned_head_stride: int,
    half_stride: tl.int64,
    block_stride: tl.tensor,
    table_stride: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,  # of the rank
    ANGLES: tl.constexpr,
    DIMS: tl.constexpr,  # those two, padded
    TURNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SCORE_DIMS: tl.constexpr,
    FNUZ: tl.constexpr,
) -> None:
    groups: tl.constexpr = (HEADS + QUERIES - 1) // QUERIES
    part, head = tl.program_id(0) // groups, tl.program_id(0) % groups * QUERIES
    parts_ptr += part * _PART_FIELDS
    row, slot = tl.load(parts_ptr).to(tl.int64), tl.load(parts_ptr + 1).to(tl.int64)
    index, count = tl.load(parts_ptr + 2), tl.load(parts_ptr + 3)
    if count == 0:
        return
    length = tl.minimum(tl.load(lens_ptr + row), TOP_K) if TOP_K else tl.load(lens_ptr + row)
    part_len = tl.cdiv(tl.cdiv(length, count), 16) * 16
    start = index * part_len
    end = tl.minimum(start + part_len, length)

    head += tl.arange(0, QUERIES)
    dim, turn = tl.arange(0, DIMS)[None, :], tl.arange(0, TURNS)[None, :]
    own = tl.minimum(head, HEADS - 1)[:, None]  # spare ones repeat the last
    query = query_ptr + row * query_stride + own * query_head_stride
    turned = turned_ptr + row * turned_stride + own * turned_head_stride + turn
    queries = [tl.trans(load_dims(query + dim + half * HALF, dim, HALF)) for half in (0, 1)]
    turns = [tl.trans(load_dims(turned + half * ANGLES, turn, ANGLES)) for half in (0, 1)]
    latent_scale, key_scale = true_scale(latent_scale, FNUZ), true_scale(key_scale, FNUZ)
    factor = scale * latent_scale * LOG2_E
    top, total = tl.full([QUERIES], LOWEST, tl.float32), tl.zeros([KEYS, QUERIES], tl.float32)
    low, high = tl.zeros([DIMS, QUERIES], tl.float32), tl.zeros([DIMS, QUERIES], tl.float32)
    sums = attend_latents(
        (top, total, low, high),
        query,
        queries,
        turns,
        (cache_ptr, table_ptr + slot * table_stride, half_stride, block_stride),
        chosen_ptr + row * TOP_K if TOP_K else None,
        start,
        end,
        factor,
        key_scale / latent_scale,
        HALF,
        ANGLES,
        BLOCK_SIZE,
        1,
        SCORE_DIMS,
        FNUZ,
    )
    size: tl.constexpr = HEADS * 2 * HALF
    outputs = out_ptr + row * size, partial_ptr + part * size, log_total_ptr + part * HEADS
    store_part(sums, latent_scale, outputs, head, count, HEADS, HALF)


def latent_decode(*arguments: Any, tiles: Tiles) -> None:
    query, turned, cache, batch, params, chosen, out = DecodeArguments(*arguments)
    (_, heads, rank), angles, num_parts = query.shape, turned.shape[2] // 2, len(batch.parts)
    partial, log_total = batch.room_for_parts(query)
    _latent_decode[(num_parts * -(-heads // tiles.queries),)](
        *(query, turned, of_any_size(fp8.as_bytes(cache)), out, partial, log_total),
        *(of_any_size(batch.block_table), batch.seq_lens, batch.parts, chosen),
        *(params.scale, *params.cache_scales, *query.stride()[:2], *turned.stride()[:2]),
        *(*cache.stride()[:2], batch.block_table.stride(0)),
        HEADS=heads,
        HALF=rank // 2,
        ANGLES=angles,
        DIMS=padded(rank // 2),
        TURNS=padded(angles),
        BLOCK_SIZE=cache.shape[3],
        TOP_K=0 if chosen is None else chosen.shape[1],
        QUERIES=tiles.queries,
        KEYS=tiles.keys,
        SCORE_DIMS=tiles.score_dims,
        FNUZ=cache.dtype == fp8.FNUZ,
        **tiles.launch_options,
    )
    merge_parts(out, partial, log_total, batch.merges)
