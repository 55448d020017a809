"""Attention in which each KV head of each token sees only the blocks that its index head chooses.

Every such pair is a decoding row of one KV head, with a block table of its own.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.kernels.arguments import Angles, HeadNorm, PagedBatch, RopeParams, head_rows
from vllm_rocm.kernels.chosen_blocks import Rows, RunShape, Sparsity
from vllm_rocm.kernels.decode_split import parts_to_fill, split_evenly
from vllm_rocm.kernels.token_rows import MOST_QUERIES, slots_and_lens
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.paged_attention import PagedAttention
from vllm_rocm.layers.step_input import LayerStep, StepInput, only
from vllm_rocm.ops.block_scores import LEAST_DENSE_CHUNK, BlockScores
from vllm_rocm.ops.chosen_runs import ChosenRuns
from vllm_rocm.ops.decode_attention import DecodeAttention
from vllm_rocm.ops.rope_and_cache import RopeAndCache
from vllm_rocm.ops.top_k import TopK
from vllm_rocm.weights.projection import Projection


class BlockIndex(NamedTuple):
    """It has a query for each KV head, and one key, which every rank holds."""

    size: int
    sparsity: Sparsity

    def projections(self, ctx: LayerContext, name: str, kv_heads: int) -> list[Projection]:
        share = ctx.shard("KV heads", kv_heads, self.size, replicate=True)
        return [
            Projection(f"{name}.index_q_proj", kv_heads * self.size, ctx.shape.hidden_size, share),
            Projection(f"{name}.index_k_proj", self.size, ctx.shape.hidden_size),
        ]


class BlockSparseAttention(PagedAttention):
    def __init__(
        self, ctx: LayerContext, name: str, *, index: BlockIndex, norm: HeadNorm, **options: Any
    ) -> None:
        """The index is normalized and rotated as the heads are."""
        (self._size, self._sparsity), (size, sparsity) = index, index
        super().__init__(ctx, name, norm=norm, **options)
        heads, dtype = self.need.kv_heads, ctx.shape.dtype
        query, key = (ctx.replicated(f"{name}.index_{each}_norm.weight", size) for each in "qk")
        self._index_rope = RopeParams(replace(norm, query_weight=query, key_weight=key))
        self._keys_index = ctx.cache(need := CacheNeed(1, size // 2, dtype, ctx.block_size))
        self._write_index = ctx.kernel(
            RopeAndCache(dtype, heads, need, head_norm=True, rotated=self._rotated, key_alone=True)
        )
        self._score_decodes, self._score_prompts = (
            ctx.kernel(BlockScores(dtype, heads, need, sparsity=sparsity, of_prompts=each))
            for each in (False, True)
        )
        self._top = TopK(dtype, sparsity.best, self._width_for(ctx.max_len))
        self._top_k = ctx.kernel(self._top)

    def _declare_decodes(self, ctx: LayerContext, decode: DecodeAttention) -> None:
        run = math.gcd(ctx.block_size, self._sparsity.block)
        shape = RunShape(self.need.kv_heads, ctx.block_size, run)
        self._runs = ChosenRuns(decode.dtype, shape, self._sparsity)
        self._list_runs, device = ctx.kernel(self._runs), ctx.kernels.device
        self._target_parts, self._launches_early = parts_to_fill(device, 1), device.launches_early
        one_head = replace(self.need, kv_heads=1, block_size=run)
        self._decode = ctx.kernel(replace(decode, heads=decode.heads_per_kv_head, cache=one_head))

    def _width_for(self, length: int) -> int:
        return -(-max(length // self._sparsity.block, self._sparsity.best) // 16) * 16

    def __call__(
        self, qkv: Tensor, angles: Angles | None, step: StepInput, wanted: Tensor | None = None
    ) -> Tensor:
        """The index's queries and key come before the others."""
        (cache, batch, _), keys = step.layers[self.cache_index], step.layers[self._keys_index]
        tokens, heads = len(qkv), self.need.kv_heads
        index, qkv = qkv.tensor_split([(heads + 1) * self._size], dim=1)
        query, index = self._cached(qkv, angles, step), index.view(tokens, -1, self._size)
        self._write_index(index, angles, keys.cache, keys.places, self._index_rope)
        if Rows not in batch.memo:
            batch.memo[Rows] = self._sparsity.rows(*slots_and_lens(batch, tokens), heads)
        rows, out, count = batch.memo[Rows], query.new_empty(query.shape), tokens
        chunk, longest = map(max, zip((0, 0), *batch.prompt_sizes, strict=True))
        if chunk >= LEAST_DENSE_CHUNK and longest <= self._sparsity.most_seen:
            self._prefill(query, cache, batch, self.params, out)
            count = batch.num_decodes
        chosen = self._choose(index[:, :heads], keys, rows, count, longest)
        at_once = max(1, MOST_QUERIES // self._heads // 16) * 16  # slices stay aligned
        for first in range(0, count, at_once):
            at = slice(first, min(count, first + at_once))
            self._attend(query[at], cache, batch, rows, chosen, first * heads, out[at])
        return only(wanted, out.flatten(1))

    def _choose(
        self, query: Tensor, keys: LayerStep, rows: Rows, count: int, longest: int
    ) -> Tensor:
        """For the first `count` tokens. Lengths do not change the memory that this takes."""
        heads, table, sparsity = query.shape[1], keys.batch.block_table, self._sparsity
        most = max(self._top.room(len(rows.slots)), heads * self._top.width)
        room = query.new_empty(2 * most, dtype=torch.float32)
        chosen, decodes = table.new_empty(len(rows.slots), sparsity.best), keys.batch.num_decodes
        for score, start, end, width in (
            (self._score_decodes, 0, decodes, self._top.width),  # a graph serves any length
            (self._score_prompts, decodes, count, min(self._width_for(longest), self._top.width)),
        ):
            for first in range(start, end, at_once := len(room) // (2 * heads * width)):
                at = slice(first * heads, min(end, first + at_once) * heads)
                scores = room[: 2 * (at.stop - at.start) * width].view(2, -1, width)
                score(query, keys.cache, table, rows, sparsity, at.start, scores[0])
                self._top_k(scores, rows.candidates[at], chosen[at])
        return chosen

    def _attend(
        self,
        query: Tensor,
        cache: Tensor,
        batch: PagedBatch,
        rows: Rows,
        chosen: Tensor,
        first: int,
        out: Tensor,
    ) -> None:
        """For the rows from `first` on."""
        (heads, _, run), size, sparsity = self._runs.shape, query.shape[2], self._sparsity
        count, (flat, to_values, to_next) = len(query) * heads, head_rows(cache)
        runs = chosen.new_empty(count, self._runs.width)
        self._list_runs(
            self._runs.shape, chosen, batch.block_table, rows, sparsity, first, to_next, runs
        )
        if (key := (split_evenly, count)) not in batch.memo:
            own = torch.arange(count + 1, dtype=torch.int32, device=out.device)
            batch.memo[key] = own, *split_evenly(own[:-1], sparsity.most_seen, self._target_parts)
        own, *split = batch.memo[key]
        each = PagedBatch(runs, own[:-1], rows.seen[first : first + count], own, count, *split)
        # A block of this view begins at every token of every head.
        shape = 2, len(flat) - to_values - run + 1, 1, run, size
        by_run = cache.as_strided(shape, (cache.stride(0), size, size, size, 1))
        if self._launches_early:  # attention reads its tables at once, so a copy must come between
            query = query.clone(memory_format=torch.contiguous_format)
        query, out = query.reshape(count, -1, size), out.view(count, -1, size)
        self._decode(query, by_run, each, self.params, out)
