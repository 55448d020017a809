"""Flash attention of prompt chunks over the paged cache.

A program takes consecutive (token, head) pairs of one KV head, so that any number of query heads
a KV head fills its tile and shares one read of the keys.

It begins with the keys nearest to its tokens, and keeps their largest score as the softmax's
reference for all earlier keys. Those then need no maximum and no rescaling, which is over a
third of the vector instructions. bfloat16 holds weights far above 1 as exactly as any others. If
they near its limit all the same, the program starts again with a running maximum.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import AttentionParams, PagedBatch
from vllm_rocm.kernels.encodings import fp8
from vllm_rocm.kernels.tiles import Tiles, padded
from vllm_rocm.kernels.triton.chiplets import renumbered
from vllm_rocm.kernels.triton.flash import LOG2_E, LOWEST, attend, queries_at
from vllm_rocm.kernels.triton.pointers import of_any_size

_LARGEST_TOTAL = tl.constexpr(2.0**64)  # of weights, which leaves as much room for the values


@triton.jit
def _first_tile(
    query_start: tl.tensor, row: tl.tensor, GROUP: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tensor:
    """Adding the row leaves each one room for a ragged last tile."""
    return query_start * GROUP // QUERIES + row


@triton.jit
def _tile_and_head(CHIPLETS: tl.constexpr, SHARES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Late tokens have the most work, so their tiles start first.

    A line of the grid stays on one chiplet. It is one of a KV head's `SHARES`, which take that
    head's tiles in turn, and so have equal work.
    """
    turns, turn, line = tl.num_programs(0), tl.program_id(0), tl.program_id(1)
    if CHIPLETS > 1:
        program = renumbered(line * turns + turn, tl.num_programs(1) * turns, CHIPLETS)
        line, turn = program // turns, program % turns
    return (turns - 1 - turn) * SHARES + line % SHARES, line // SHARES


@triton.jit(
    do_not_specialize=["num_decodes", "num_prefills"], do_not_specialize_on_alignment=["ahead_ptr"]
)
def _prefill_attention(
    query_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    ahead_ptr: tl.tensor,  # None: causal
    scale: float,
    value_scale: float,
    cap: float | None,
    query_stride: int,
    values_offset: tl.int64,
    block_stride: int,
    table_stride: int,
    num_decodes: int,
    num_prefills: int,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SCORE_DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    FNUZ: tl.constexpr,
    ONE_LOOP: tl.constexpr,
    MASKS_EDGES: tl.constexpr,
    TRACKS_TOP: tl.constexpr,
    CHIPLETS: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    tile, kv_head = _tile_and_head(CHIPLETS, SHARES)
    cuts: tl.constexpr = (SIZE + VALUE_DIMS - 1) // VALUE_DIMS
    tile, dim = tile // cuts, tile % cuts * VALUE_DIMS + tl.arange(0, VALUE_DIMS)[None, :]
    starts_ptr += num_decodes
    prefill, first_token = -1, tl.load(starts_ptr)
    for base in range(0, num_prefills, 128):
        rows = base + tl.arange(0, 128)
        starts = tl.load(starts_ptr + rows, mask=rows < num_prefills, other=0) - first_token
        begun = (rows < num_prefills) & (_first_tile(starts, rows, GROUP, QUERIES) <= tile)
        prefill += tl.sum(begun.to(tl.int32))
    query_start = tl.load(starts_ptr + prefill)
    query_len = tl.load(starts_ptr + prefill + 1) - query_start
    first_pair = (tile - _first_tile(query_start - first_token, prefill, GROUP, QUERIES)) * QUERIES
    if first_pair >= query_len * GROUP:
        return

    pair = first_pair + tl.arange(0, QUERIES)
    token = tl.minimum(pair // GROUP, query_len - 1)
    head = kv_head * GROUP + pair % GROUP
    batch_token = (query_start + token).to(tl.int64)
    query_at = batch_token * query_stride + head * SIZE
    query = queries_at(query_ptr + query_at, SIZE, DIMS, SCORE_DIMS)
    slope = None if slopes_ptr is None else tl.load(slopes_ptr + head)

    context = tl.load(lens_ptr + num_decodes + prefill) - query_len
    position = context + token
    lowest = context + first_pair // GROUP
    end = context + tl.minimum((first_pair + QUERIES - 1) // GROUP + 1, query_len)
    blocks_ptr = table_ptr + tl.load(slots_ptr + num_decodes + prefill).to(tl.int64) * table_stride
    keys_ptr = cache_ptr + kv_head * (BLOCK_SIZE * SIZE)
    values_ptr = keys_ptr + values_offset

    first_top = tl.full([QUERIES], LOWEST, tl.float32)
    first_total = tl.zeros([QUERIES], tl.float32)
    if sinks_ptr is not None:
        first_top, first_total = tl.load(sinks_ptr + head) * LOG2_E, first_total + 1
    zeros = tl.zeros([QUERIES, VALUE_DIMS], tl.float32)
    start = tl.maximum(lowest - WINDOW + 1, 0) if WINDOW > 0 else 0
    clear_from, clear_len = 0, lowest // KEYS * KEYS  # whole tiles that precede every row
    has_gap: tl.constexpr = WINDOW > 0 and MASKS_EDGES
    has_clear: tl.constexpr = has_gap or (WINDOW == 0 and not ONE_LOOP)
    if has_gap:
        clear_from = start + tl.cdiv(tl.maximum(end - WINDOW, 0) - start, KEYS) * KEYS
        clear_len = tl.maximum(lowest - clear_from, 0) // KEYS * KEYS
    ahead = None
    if ahead_ptr is not None:
        ahead = tl.load(ahead_ptr + batch_token)
        end = tl.max(position + ahead) + 1
    top, total, out = attend(
        query, position, slope, first_top, first_total, zeros, dim, keys_ptr, values_ptr,
        blocks_ptr, clear_len if has_clear and not has_gap else start, end, scale, cap,
        block_stride, SIZE, BLOCK_SIZE, WINDOW, KEYS, SCORE_DIMS, FNUZ, True,
        gap_from=clear_from, gap_len=clear_len if has_gap else None, ahead=ahead,
    )  # fmt: skip
    keeps_top: tl.constexpr = has_clear and not TRACKS_TOP
    if has_clear:
        top, total, out = attend(
            query, position, slope, top, total, out, dim, keys_ptr, values_ptr, blocks_ptr,
            clear_from, clear_from + clear_len, scale, cap, block_stride,
            SIZE, BLOCK_SIZE, 0, KEYS, SCORE_DIMS, FNUZ, False, KEEPS_TOP=keeps_top,
        )  # fmt: skip
    if keeps_top and tl.max(total) > _LARGEST_TOTAL:
        top, total, out = attend(
            query, position, slope, first_top, first_total, zeros, dim, keys_ptr, values_ptr,
            blocks_ptr, start, end, scale, cap, block_stride,
            SIZE, BLOCK_SIZE, WINDOW, KEYS, SCORE_DIMS, FNUZ, True, ahead=ahead, IS_RARE=True,
        )  # fmt: skip
    out_at = ((batch_token * (KV_HEADS * GROUP) + head) * SIZE)[:, None] + dim
    real = (pair < query_len * GROUP)[:, None] & (dim < SIZE)
    out *= (value_scale / total)[:, None]
    tl.store(out_ptr + out_at, out.to(out_ptr.dtype.element_ty), mask=real)


def prefill_attention(
    query: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    params: AttentionParams,
    out: Tensor,
    *,
    tiles: Tiles,
    chiplets: int,
) -> None:
    tokens, heads, size = query.shape
    kv_heads, block_size = cache.shape[2:4]
    group, num_prefills = heads // kv_heads, batch.slots.shape[0] - batch.num_decodes
    most_tokens = tokens if batch.has_idle_rows else tokens - batch.num_decodes
    num_tiles = most_tokens * group // tiles.queries + num_prefills
    shares = chiplets // math.gcd(chiplets, kv_heads)  # the fewest that fill all chiplets alike
    value_dims = tiles.value_dims or padded(size)
    programs = num_tiles * -(-size // value_dims)
    _prefill_attention[-(-programs // shares), kv_heads * shares](
        query,
        of_any_size(fp8.as_bytes(cache)),
        out,
        of_any_size(batch.block_table),
        batch.slots,
        batch.seq_lens,
        batch.query_starts,
        params.alibi_slopes,
        params.sinks,
        batch.ahead if params.two_way else None,
        *params.folded_scales(cache),
        params.cap,
        query.stride(0),
        *cache.stride()[:2],
        batch.block_table.stride(0),
        batch.num_decodes,
        num_prefills,
        GROUP=group,
        KV_HEADS=kv_heads,
        SIZE=size,
        DIMS=padded(size),
        BLOCK_SIZE=block_size,
        WINDOW=params.window,
        QUERIES=tiles.queries,
        KEYS=tiles.keys,
        SCORE_DIMS=tiles.score_dims,
        VALUE_DIMS=value_dims,
        FNUZ=cache.dtype == fp8.FNUZ,
        ONE_LOOP=tiles.one_loop,
        MASKS_EDGES=tiles.masks_edges,
        TRACKS_TOP=tiles.tracks_top or out.dtype == torch.float16,  # which ends at 65,504
        CHIPLETS=chiplets,
        SHARES=shares,
        **tiles.launch_options,
    )
