"""Each token's attention over its window and compressed entries. Few tokens split their keys."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.compressed import AttendArguments, Entries
from vllm_rocm.kernels.encodings import fp8
from vllm_rocm.kernels.tiles import Tiles, padded
from vllm_rocm.kernels.triton.decode_attention import merge_parts
from vllm_rocm.kernels.triton.flash import LOG2_E, LOWEST, lift, load_dims, true_scale
from vllm_rocm.kernels.triton.latent_decode import attend_latents, store_part
from vllm_rocm.kernels.triton.pointers import of_any_size

_MOST_PARTS = 32


@triton.jit(do_not_specialize=["parts"])
def _compressed_attention(
    query_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    merges_ptr: tl.tensor,
    cache_ptr: tl.tensor,  # of the window, like the next three
    table_ptr: tl.tensor,
    half_stride: tl.int64,
    block_stride: tl.tensor,
    entries_ptr: tl.tensor,  # None, or the same four of the compressed entries
    entries_table_ptr: tl.tensor,
    entries_half_stride: tl.int64,
    entries_block_stride: tl.tensor,
    scale: float,
    cache_scale: float,
    parts: int,  # the most of a token
    query_stride: int,
    table_stride: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    DIMS: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    EVERY: tl.constexpr,
    STEP: tl.constexpr,
    TOP_K: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SCORE_DIMS: tl.constexpr,
    FNUZ: tl.constexpr,
) -> None:
    groups: tl.constexpr = (HEADS + QUERIES - 1) // QUERIES
    part, head = tl.program_id(0) // groups, tl.program_id(0) % groups * QUERIES
    token, index = (part // parts).to(tl.int64), part % parts
    length = tl.load(lens_ptr + token)
    blocks = tl.load(slots_ptr + token).to(tl.int64) * table_stride
    recent, entries = tl.minimum(length, WINDOW), 0 if entries_ptr is None else length // EVERY
    if TOP_K:
        entries = tl.minimum(entries, TOP_K)
    before = tl.cdiv(recent, KEYS) * KEYS  # the entries, so that no tile has both kinds
    share = tl.cdiv(before + entries, parts * KEYS) * KEYS
    start, count = index * share, tl.cdiv(before + entries, share)
    if (parts > 1) & (index + head == 0):
        tl.store(merges_ptr + token * 4, token)
        tl.store(merges_ptr + token * 4 + 1, part)
        tl.store(merges_ptr + token * 4 + 2, tl.where(count > 1, count, 0))
    if index >= count:
        return

    head += tl.arange(0, QUERIES)
    own, dim = tl.minimum(head, HEADS - 1), tl.arange(0, DIMS)[None, :]  # spares repeat the last
    query = query_ptr + token * query_stride + own[:, None] * (2 * HALF)
    queries = [tl.trans(load_dims(query + dim + half * HALF, dim, HALF)) for half in (0, 1)]
    cache_scale = true_scale(cache_scale, FNUZ)
    factor = scale * cache_scale * LOG2_E
    raised: tl.constexpr = lift(query_ptr.dtype.element_ty)
    sink = tl.maximum(tl.load(sinks_ptr + own) * LOG2_E - raised, LOWEST)
    total = tl.zeros([KEYS, QUERIES], tl.float32) + tl.where(index == 0, 2.0**raised / KEYS, 0.0)
    low, high = tl.zeros([DIMS, QUERIES], tl.float32), tl.zeros([DIMS, QUERIES], tl.float32)
    sums = tl.where(index == 0, sink, LOWEST), total, low, high
    for compressed in tl.static_range(1 if entries_ptr is None else 2):
        if compressed:
            table = entries_table_ptr + blocks
            paged = entries_ptr, table, entries_half_stride, entries_block_stride
            first, end = tl.maximum(start - before, 0), tl.minimum(start - before + share, entries)
        else:
            paged = cache_ptr, table_ptr + blocks, half_stride, block_stride
            first = length - recent + start
            end = tl.minimum(length - recent + start + share, length)
        sums = attend_latents(
            sums,
            query,
            queries,
            None,
            paged,
            chosen_ptr + token * TOP_K if compressed * TOP_K else None,
            first,
            end,
            factor,
            1.0,
            HALF,
            0,
            BLOCK_ENTRIES if compressed else BLOCK_SIZE,
            STEP if compressed else 1,
            SCORE_DIMS,
            FNUZ,
        )
    size: tl.constexpr = HEADS * 2 * HALF
    outputs = out_ptr + token * size, partial_ptr + part * size, log_total_ptr + part * HEADS
    store_part(sums, cache_scale, outputs, head, count, HEADS, HALF)


def _paged(held: Entries | None) -> tuple[Any, ...]:
    if held is None:
        return None, None, 0, 0
    return of_any_size(fp8.as_bytes(held.cache)), of_any_size(held.table), *held.cache.stride()[:2]


def compressed_attention(*arguments: Any, programs: int, tiles: Tiles) -> Tensor:
    """So many `programs` keep the device busy."""
    query, slots, lens, recent, compressed, chosen, params = AttendArguments(*arguments)
    tokens, heads, size = query.shape
    out = query.new_empty(query.shape)
    last = compressed or recent
    groups = -(-heads // tiles.queries)
    parts = max(1, min(programs // (tokens * groups), _MOST_PARTS))
    room = tokens * parts if parts > 1 else 1
    partial = query.new_empty(room, heads, size, dtype=torch.float32)
    log_total, merges = partial.new_empty(room, heads), slots.new_empty(tokens, 4)
    _compressed_attention[(tokens * parts * groups,)](
        *(query, slots, lens, chosen, params.sinks, out, partial, log_total, merges),
        *(*_paged(recent), *_paged(compressed), params.scale, params.cache_scales[0], parts),
        *(query.stride(0), recent.table.stride(0), heads, size // 2, padded(size // 2)),
        *(params.window, recent.cache.shape[3], last.cache.shape[3], last.every, last.block_step),
        TOP_K=0 if chosen is None else chosen.shape[1],
        QUERIES=tiles.queries,
        KEYS=tiles.keys,
        SCORE_DIMS=tiles.score_dims,
        FNUZ=recent.cache.dtype == fp8.FNUZ,
        **tiles.launch_options,
    )
    if parts > 1:
        merge_parts(out, partial, log_total, merges)
    return out
