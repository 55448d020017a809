"""Paged attention in torch: queries of like size are padded to one batch and attended together.

It reads the lengths on the host, so it cannot be captured in a graph.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm.kernels.arguments import AttentionParams, PagedBatch, head_rows
from vllm_rocm.kernels.encodings.fp8 import as_bytes

_PIECE_TOKENS = 256  # longer queries are cut, which bounds the masks
_BUCKET_ELEMENTS = 2**24  # of one bucket's gathered keys, and of its scores


@dataclass(frozen=True)
class _Bucket:
    """Padding repeats a real query or key, so nothing unwritten is ever loaded."""

    queries: Tensor  # [pieces, queries], tokens of the batch
    keys: Tensor  # [pieces * KV heads * keys], from `head_rows`
    distance: Tensor  # [pieces, 1, queries, keys], key position less query position
    visible: Tensor  # the same shape
    real: Tensor  # which of the flattened queries are not padding
    targets: Tensor  # their tokens of the batch


def attend(
    query: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    params: AttentionParams,
    out: Tensor,
    rows: range,
) -> None:
    """Fills the tokens of these rows in `out`."""
    (_, heads, size), kv_heads = query.shape, cache.shape[2]
    window, ahead = params.window, batch.ahead if params.two_way else None
    memo_key = rows, window, ahead is None, heads, cache.shape, cache.stride()
    if memo_key not in batch.memo:
        batch.memo[memo_key] = _buckets(batch, rows, window, ahead, heads, cache)
    table, to_values, _ = head_rows(as_bytes(cache))
    for bucket in batch.memo[memo_key]:
        pieces, length = bucket.queries.shape
        key, value = (
            half.index_select(0, bucket.keys).view(pieces, kv_heads, -1, size)
            for half in (table, table[to_values:])
        )
        if cache.itemsize == 1:
            key, value = (
                half.view(cache.dtype).float().mul_(scale).to(query.dtype)
                for half, scale in zip((key, value), params.cache_scales, strict=True)
            )
        attention = _by_scores if params.cap or params.sinks is not None else _in_one_call
        q, mask = query[bucket.queries].transpose(1, 2), bucket.visible
        if params.alibi_slopes is not None:
            bias = params.alibi_slopes[:, None, None] * bucket.distance
            mask, q, key, value = bias.where(mask, -math.inf), q.float(), key.float(), value.float()
        result = attention(q, key, value, mask, params)
        result = result.reshape(pieces, heads, length, size).transpose(1, 2).flatten(0, 1)
        real = result if length == 1 else result[bucket.real]
        out.index_copy_(0, bucket.targets, real.to(out.dtype))


def _in_one_call(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams
) -> Tensor:
    (pieces, _, length, size), kv_heads = query.shape, key.shape[1]
    if length == 1:  # the heads that share keys become the queries of one head
        query = query.reshape(pieces, kv_heads, -1, size)
        if mask.shape[1] > 1:
            mask = mask.reshape(pieces, kv_heads, -1, mask.shape[-1])
    return functional.scaled_dot_product_attention(
        query, key, value, mask, scale=params.scale, enable_gqa=length > 1
    )


def _by_scores(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams
) -> Tensor:
    """torch's own attention takes neither a cap nor sinks."""
    (pieces, heads, length, size), (_, kv_heads, keys, _) = query.shape, key.shape
    scores = query.float().reshape(pieces, kv_heads, -1, size) @ key.float().mT * params.scale
    scores = capped(scores, params.cap).view(pieces, heads, length, keys)
    scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    log_total = scores.logsumexp(dim=-1, keepdim=True)
    if params.sinks is not None:
        log_total = log_total.logaddexp(params.sinks[:, None, None])
    return (scores - log_total).exp().view(pieces, kv_heads, -1, keys) @ value.float()


def capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else (x / cap).tanh_().mul_(cap)


def _buckets(
    batch: PagedBatch, rows: range, window: int, ahead: Tensor | None, heads: int, cache: Tensor
) -> list[_Bucket]:
    kv_heads, size = cache.shape[2], cache.shape[4]
    slots, lens, starts = batch.slots.tolist(), batch.seq_lens.tolist(), batch.query_starts.tolist()
    alike: dict[tuple[int, int], list[tuple[int, ...]]] = defaultdict(list)
    later = [] if ahead is None else ahead.tolist()
    for row in rows:
        for token in range(starts[row], starts[row + 1], _PIECE_TOKENS):
            queries = min(_PIECE_TOKENS, starts[row + 1] - token)
            position = lens[row] - (starts[row + 1] - token)
            first_key = max(0, position - window + 1) if window else 0
            ends = (at + more for at, more in enumerate(later[token : token + queries], 1))
            keys = position + max(ends, default=queries) - first_key
            piece = (slots[row], token, queries, position, first_key, keys)
            alike[queries.bit_length(), max(keys, 64).bit_length()].append(piece)
    buckets = []
    for (query_bits, key_bits), pieces in alike.items():
        at_once = max(
            1, (_BUCKET_ELEMENTS >> key_bits) // max(kv_heads * size, heads << query_bits)
        )
        for some in torch.tensor(pieces, device=batch.slots.device).split(at_once):
            buckets.append(_bucket(some, batch.block_table, window, ahead, cache))
    return buckets


def _bucket(
    pieces: Tensor, table: Tensor, window: int, ahead: Tensor | None, cache: Tensor
) -> _Bucket:
    (kv_heads, block_size), (_, _, to_next) = cache.shape[2:4], head_rows(cache)
    slot, token, queries, position, first_key, keys = pieces[:, :, None].unbind(dim=1)
    query_index = torch.arange(int(queries.max()), device=pieces.device)
    key_index = torch.arange(int(keys.max()), device=pieces.device)
    query_offset = query_index.minimum(queries - 1)
    key_position = first_key + key_index.minimum(keys - 1)
    blocks = table[slot, key_position // block_size].long()[:, None]
    head = torch.arange(kv_heads, device=pieces.device)[:, None]
    cache_rows = blocks * to_next + head * block_size + (key_position % block_size)[:, None]
    distance = (first_key + key_index).int()[:, None] - (position + query_offset).int()[:, :, None]
    tokens = token + query_offset
    visible = distance <= (0 if ahead is None else ahead[tokens][:, :, None])
    if window:
        visible &= distance > -window
    real = (query_index < queries).flatten().nonzero()[:, 0]
    return _Bucket(
        tokens,
        cache_rows.flatten(),
        distance[:, None],
        visible[:, None],
        real,
        tokens.flatten()[real],
    )
