"""Prompt attention through the vendor's flash kernel in torch, which on ROCm is AOTriton or CK.

That kernel cannot read pages, so the keys and values of some prompts are gathered first. It is
called by its own name, and so raises where `scaled_dot_product_attention` would fall back to a path
that holds all scores. Only under that name is a causal mask aligned with the last key.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm.kernels.arguments import AttentionParams, PagedBatch, head_rows

_ROOM_BYTES = 2**27  # for what is gathered, unless one KV head of the longest context takes more
# Of the prompts of a call, times the longest. On ROCm each such token takes 4 bytes a head.
_MOST_PADDED_TOKENS = 2**16


@dataclass(frozen=True)
class _Tables:
    places: Tensor  # of each key and then of each value, in a cache that has a row for each
    query_starts: Tensor  # int32 [prompts + 1]
    key_starts: Tensor  # likewise


@dataclass(frozen=True)
class _Call:
    """Consecutive prompts. Their numbers of keys are upper bounds."""

    rows: slice
    tokens: slice
    kv_heads: slice
    keys: int
    most_queries: int
    most_keys: int
    tables: _Tables | None = None


def prefill_attention(
    query: Tensor, cache: Tensor, batch: PagedBatch, params: AttentionParams, out: Tensor
) -> None:
    """Causal, with no window, ALiBi, sinks or cap."""
    kv_heads, size = cache.shape[2], cache.shape[4]
    if (memo_key := (__name__, cache.shape, cache.stride(), cache.dtype)) not in batch.memo:
        batch.memo[memo_key] = _plan(query, cache, batch)
    calls, room, wide_room = batch.memo[memo_key]
    words = head_rows(cache)[0].view(torch.int64)  # they copy faster than single numbers
    group, (key_scale, value_scale) = query.shape[1] // kv_heads, params.cache_scales
    for call in calls:
        tables = call.tables or _tables(call, cache, batch)
        count = len(tables.places)
        gathered = torch.index_select(words, 0, tables.places, out=room[:count]).view(cache.dtype)
        if wide_room is not None:  # unscaled, which is exact
            gathered = wide_room[:count].copy_(gathered)
        key, value = gathered.view(2, call.keys, -1, size)
        at = call.tokens, slice(call.kv_heads.start * group, call.kv_heads.stop * group)
        result = torch.ops.aten._flash_attention_forward(  # noqa: SLF001
            *(query[at], key, value, tables.query_starts, tables.key_starts),
            *(call.most_queries, call.most_keys),
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=params.scale * key_scale,
        )[0]
        torch.mul(result, value_scale, out=out[at])


def _plan(
    query: Tensor, cache: Tensor, batch: PagedBatch
) -> tuple[list[_Call], Tensor, Tensor | None]:
    """Every step takes the same room, so the step that measures memory takes it too."""
    _, _, kv_heads, block_size, size = cache.shape
    slots, blocks = batch.block_table.shape
    longest, is_narrow = blocks * block_size, cache.dtype != query.dtype
    key_bytes = 2 * size * (cache.itemsize + query.itemsize * is_narrow)  # with its value
    capacity = max(longest, min(_ROOM_BYTES // key_bytes, slots * longest * kv_heads))
    room = cache.new_empty(2 * capacity, size).view(torch.int64)
    wide_room = query.new_empty(2 * capacity, size) if is_narrow else None
    prompts = [(queries, min(keys, longest)) for queries, keys in batch.prompt_sizes]
    calls = list(_calls(prompts, batch.num_decodes, kv_heads, capacity))
    if sum(keys for _, keys in prompts) * kv_heads <= capacity:  # else the tables have no bound
        calls = [replace(call, tables=_tables(call, cache, batch)) for call in calls]
    return calls, room, wide_room


def _calls(
    prompts: Sequence[tuple[int, int]], num_decodes: int, kv_heads: int, capacity: int
) -> Iterator[_Call]:
    """Each has at most `capacity` keys in all its heads, so a long context goes head by head."""
    row = token = num_decodes
    for run in _runs(prompts, capacity // kv_heads):
        queries, keys = zip(*run, strict=True)
        rows, tokens = slice(row, row + len(run)), slice(token, token + sum(queries))
        for head in range(0, kv_heads, step := capacity // sum(keys)):
            heads = slice(head, min(head + step, kv_heads))
            yield _Call(rows, tokens, heads, sum(keys), max(queries), max(keys))
        row, token = rows.stop, tokens.stop


def _runs(prompts: Sequence[tuple[int, int]], most_keys: int) -> Iterator[list[tuple[int, int]]]:
    run: list[tuple[int, int]] = []
    total = widest = 0
    for queries, keys in prompts:
        total, widest = total + keys, max(widest, queries)
        if run and (total > most_keys or widest * (len(run) + 1) > _MOST_PADDED_TOKENS):
            yield run
            run, total, widest = [], keys, queries
        run.append((queries, keys))
    yield run


def _tables(call: _Call, cache: Tensor, batch: PagedBatch) -> _Tables:
    """From the true lengths. The spare places repeat the last key, for the next may be NaN."""
    block_size, (_, to_values, to_next) = cache.shape[3], head_rows(cache)
    lens, device = batch.seq_lens[call.rows], cache.device
    ends = lens.cumsum(0)
    key = torch.arange(call.keys, device=device).minimum(ends[-1] - 1)
    row = torch.searchsorted(ends, key, right=True)
    position = key - (ends - lens)[row]
    block = batch.block_table[batch.slots[call.rows][row], position // block_size].long()
    first_head = block * to_next + position % block_size
    heads = torch.arange(call.kv_heads.start, call.kv_heads.stop, device=device)
    keys = (first_head[:, None] + heads * block_size).flatten()
    return _Tables(
        torch.cat([keys, keys + to_values]),
        batch.query_starts[call.rows.start : call.rows.stop + 1] - call.tokens.start,
        functional.pad(ends, (1, 0)).int(),
    )
