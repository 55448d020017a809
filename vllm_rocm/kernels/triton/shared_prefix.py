"""Attention of several rows' new tokens over a piece of the prefix that they share."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import AttentionParams, PagedBatch
from vllm_rocm.kernels.encodings import fp8
from vllm_rocm.kernels.prefix_split import PIECE_FIELDS
from vllm_rocm.kernels.tiles import Tiles, padded
from vllm_rocm.kernels.triton.early import wait_for_inputs
from vllm_rocm.kernels.triton.flash import LOG2_E, LOWEST, attend, queries_at
from vllm_rocm.kernels.triton.pointers import of_any_size

_PIECE_FIELDS = tl.constexpr(PIECE_FIELDS)


@triton.jit
def _shared_prefix(
    query_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    members_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    scale: float,
    value_scale: float,
    cap: float | None,
    query_stride: int,
    values_offset: tl.int64,
    block_stride: int,
    table_stride: int,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SCORE_DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    FNUZ: tl.constexpr,
    ONE_LOOP: tl.constexpr,
) -> None:
    wait_for_inputs()
    pieces_ptr += tl.program_id(0) // KV_HEADS * _PIECE_FIELDS
    kv_head, count = tl.program_id(0) % KV_HEADS, tl.load(pieces_ptr + 4)
    if count == 0:
        return
    pair, dim = tl.arange(0, QUERIES), tl.arange(0, VALUE_DIMS)[None, :]
    if VALUE_DIMS < DIMS:
        dim += tl.program_id(1) * VALUE_DIMS
    member = members_ptr + (tl.load(pieces_ptr + 3) + tl.minimum(pair // GROUP, count - 1)) * 2
    row, head = tl.load(member).to(tl.int64), kv_head * GROUP + pair % GROUP
    query = queries_at(query_ptr + (row * query_stride + head * SIZE), SIZE, DIMS, SCORE_DIMS)
    slope = None if slopes_ptr is None else tl.load(slopes_ptr + head)
    keys_ptr = cache_ptr + kv_head * (BLOCK_SIZE * SIZE)
    values_ptr = keys_ptr + values_offset
    blocks_ptr = table_ptr + tl.load(pieces_ptr).to(tl.int64) * table_stride
    start, end = tl.load(pieces_ptr + 1), tl.load(pieces_ptr + 2)
    # ALiBi counts from the piece's end at first: a large bias would round the scores away.
    position = tl.zeros([QUERIES], tl.int32) + end
    masked_from = start if ONE_LOOP else end - (end - start) % KEYS
    top, total = tl.full([QUERIES], LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    out = tl.zeros([QUERIES, VALUE_DIMS], tl.float32)
    if not ONE_LOOP:
        top, total, out = attend(
            query, position, slope, top, total, out, dim, keys_ptr, values_ptr, blocks_ptr,
            start, masked_from, scale, cap, block_stride,
            SIZE, BLOCK_SIZE, 0, KEYS, SCORE_DIMS, FNUZ, False,
        )  # fmt: skip
    top, total, out = attend(
        query, position, slope, top, total, out, dim, keys_ptr, values_ptr, blocks_ptr,
        masked_from, end, scale, cap, block_stride,
        SIZE, BLOCK_SIZE, 0, KEYS, SCORE_DIMS, FNUZ, True,
    )  # fmt: skip
    result = (tl.load(member + 1) + tl.load(pieces_ptr + 5)) * (KV_HEADS * GROUP) + head
    real = pair < count * GROUP
    if slope is not None:
        top += slope * (end + 1 - tl.load(lens_ptr + row)).to(tl.float32) * LOG2_E
    out *= (value_scale / total)[:, None]
    tl.store(out_ptr + result[:, None] * SIZE + dim, out, mask=real[:, None] & (dim < SIZE))
    tl.store(log_total_ptr + result, top + tl.log2(total), mask=real)


def shared_prefix(
    query: Tensor, cache: Tensor, batch: PagedBatch, params: AttentionParams, *, tiles: Tiles
) -> None:
    assert batch.shared is not None
    (_, heads, size), (kv_heads, block_size) = query.shape, cache.shape[2:4]
    value_dims = tiles.value_dims or padded(size)
    _shared_prefix[len(batch.shared.pieces) * kv_heads, -(-size // value_dims)](
        query,
        of_any_size(fp8.as_bytes(cache)),
        *batch.shared.results(query),
        of_any_size(batch.block_table),
        batch.seq_lens,
        batch.shared.pieces,
        batch.shared.members,
        params.alibi_slopes,
        *params.folded_scales(cache),
        params.cap,
        query.stride(0),
        *cache.stride()[:2],
        batch.block_table.stride(0),
        GROUP=heads // kv_heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        DIMS=padded(size),
        BLOCK_SIZE=block_size,
        QUERIES=tiles.queries,
        KEYS=tiles.keys,
        SCORE_DIMS=tiles.score_dims,
        VALUE_DIMS=value_dims,
        FNUZ=cache.dtype == fp8.FNUZ,
        ONE_LOOP=tiles.one_loop,
        **tiles.launch_options,
    )
