"""Attention of one new token a row: a program for each part and KV head, then a merge."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import AttentionParams, PagedBatch
from vllm_rocm.kernels.decode_split import MAX_PARTS_PER_ROW, PART_FIELDS
from vllm_rocm.kernels.encodings import fp8
from vllm_rocm.kernels.tiles import Tiles, padded
from vllm_rocm.kernels.triton.flash import LOG2_E, LOWEST, attend
from vllm_rocm.kernels.triton.pointers import of_any_size
from vllm_rocm.kernels.triton.target import is_lean

_PART_FIELDS = tl.constexpr(PART_FIELDS)


@triton.jit
def _decode_attention(
    query_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    prefix_ptr: tl.tensor,
    prefix_log_total_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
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
    WINDOW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SCORE_DIMS: tl.constexpr,
    FNUZ: tl.constexpr,
) -> None:
    part, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    parts_ptr += part * _PART_FIELDS
    row, slot = tl.load(parts_ptr).to(tl.int64), tl.load(parts_ptr + 1).to(tl.int64)
    index, count = tl.load(parts_ptr + 2), tl.load(parts_ptr + 3)
    if count == 0:
        return

    length = tl.load(lens_ptr + row)
    first = tl.maximum(length - WINDOW, 0) if WINDOW > 0 else tl.load(parts_ptr + 4)
    part_len = tl.cdiv(tl.cdiv(length - first, count), 16) * 16
    start = first + index * part_len
    end = tl.minimum(start + part_len, length)

    member = tl.arange(0, QUERIES)
    head = kv_head * GROUP + member
    dim = tl.arange(0, DIMS)[None, :]
    real = (member < GROUP)[:, None] & (dim < SIZE)
    at = head[:, None] * SIZE + dim
    query_ptr += row * query_stride
    if SCORE_DIMS:  # spare rows repeat the last head
        query = query_ptr + (kv_head * GROUP + tl.minimum(member, GROUP - 1))[:, None] * SIZE
    else:
        query = tl.load(query_ptr + at, mask=real, other=0.0)
    slope = None if slopes_ptr is None else tl.load(slopes_ptr + head, member < GROUP, 0.0)
    keys_ptr = cache_ptr + kv_head * (BLOCK_SIZE * SIZE)
    top, total = tl.full([QUERIES], LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    if sinks_ptr is not None:  # a row's first part has them
        sink = tl.load(sinks_ptr + head, member < GROUP, 0.0) * LOG2_E
        top, total = tl.where(index == 0, sink, top), tl.where(index == 0, 1.0, total)
    top, total, out = attend(
        query, tl.zeros([QUERIES], tl.int32) + length - 1, slope, top, total,
        tl.zeros([QUERIES, DIMS], tl.float32), dim,
        keys_ptr, keys_ptr + values_offset, table_ptr + slot * table_stride,
        start, end, scale, cap, block_stride, SIZE, BLOCK_SIZE, 0, KEYS, SCORE_DIMS, FNUZ, True,
        TRANSPOSED=is_lean() and QUERIES == 16,
    )  # fmt: skip
    out *= value_scale
    heads: tl.constexpr = KV_HEADS * GROUP
    if prefix_ptr is not None:  # a row's first part takes in what was found for its shared prefix
        results = tl.load(parts_ptr + 5)
        for result in range(results, results + tl.where(index == 0, tl.load(parts_ptr + 6), 0)):
            log_total = tl.load(prefix_log_total_ptr + result * heads + head, member < GROUP, 0.0)
            found = tl.load(prefix_ptr + result * (heads * SIZE) + at, mask=real, other=0.0)
            new_top = tl.maximum(top, log_total)
            fade, weight = tl.exp2(top - new_top), tl.exp2(log_total - new_top)
            top, total = new_top, total * fade + weight
            out = out * fade[:, None] + found * weight[:, None]
    total = tl.where(start < end, total, 1.0)  # an empty part is zeros of no weight
    out /= total[:, None]
    if count == 1:
        tl.store(out_ptr + row * (heads * SIZE) + at, out.to(out_ptr.dtype.element_ty), mask=real)
    else:
        tl.store(partial_ptr + part * (heads * SIZE) + at, out, mask=real)
        tl.store(log_total_ptr + part * heads + head, top + tl.log2(total), mask=member < GROUP)


@triton.jit
def _merge_parts(
    out_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    merges_ptr: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    merge, head = tl.program_id(0), tl.program_id(1)
    row = tl.load(merges_ptr + merge * 4).to(tl.int64)
    first = tl.load(merges_ptr + merge * 4 + 1)
    count = tl.load(merges_ptr + merge * 4 + 2)
    if count == 0:
        return
    dim = tl.arange(0, DIMS)
    top, total = tl.full([], LOWEST, tl.float32), tl.full([], 0.0, tl.float32)
    out = tl.zeros([DIMS], tl.float32)
    for base in range(0, count, PARTS):
        index = base + tl.arange(0, PARTS)
        at = (first + index) * HEADS + head
        log_total = tl.load(log_total_ptr + at, mask=index < count, other=LOWEST)
        real = (index < count)[:, None] & (dim < SIZE)[None, :]
        partial = tl.load(partial_ptr + at[:, None] * SIZE + dim[None, :], mask=real, other=0.0)
        new_top = tl.maximum(top, tl.max(log_total))
        weight, fade = tl.exp2(log_total - new_top), tl.exp2(top - new_top)
        total = total * fade + tl.sum(weight)
        out = out * fade + tl.sum(partial * weight[:, None], 0)
        top = new_top
    merged = (out / total).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + (row * HEADS + head) * SIZE + dim, merged, mask=dim < SIZE)


def decode_attention(
    query: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    params: AttentionParams,
    out: Tensor,
    *,
    tiles: Tiles,
) -> None:
    _, heads, size = query.shape
    kv_heads, block_size = cache.shape[2:4]
    num_parts = batch.parts.shape[0]
    partial, log_total = batch.room_for_parts(query)
    _decode_attention[(num_parts * kv_heads,)](
        query,
        of_any_size(fp8.as_bytes(cache)),
        out,
        partial,
        log_total,
        *(batch.shared.results(query) if batch.shared else (None, None)),
        of_any_size(batch.block_table),
        batch.seq_lens,
        batch.parts,
        params.alibi_slopes,
        params.sinks,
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
        WINDOW=params.window,
        QUERIES=tiles.queries,
        KEYS=tiles.keys,
        SCORE_DIMS=tiles.score_dims,
        FNUZ=cache.dtype == fp8.FNUZ,
        **tiles.launch_options,
    )
    merge_parts(out, partial, log_total, batch.merges)


def merge_parts(out: Tensor, partial: Tensor, log_total: Tensor, merges: Tensor) -> None:
    _, heads, size = out.shape
    _merge_parts[len(merges), heads](
        out, partial, log_total, merges, heads, size, padded(size), MAX_PARTS_PER_ROW // 8
    )
