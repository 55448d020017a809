"""Sparse attention's indexer, which chooses the keys that each token sees. Every rank runs all."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.kernels.arguments import Angles
from vllm_rocm.kernels.latents import read_latents
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Linear
from vllm_rocm.layers.step_input import StepInput
from vllm_rocm.ops.rope_and_cache import rotated
from vllm_rocm.weights.projection import Projection


class Indexer:
    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        *,
        heads: int,
        size: int,
        top_k: int,
        query_rank: int,
        interleaved: bool,
    ) -> None:
        hidden, self.top_k, self._is_claimed = ctx.shape.hidden_size, top_k, False
        self._queries = Linear(ctx, Projection(f"{name}.wq_b", heads * size, query_rank))
        self._key = Linear(ctx, Projection(f"{name}.wk", size, hidden))
        self._weights = Linear(ctx, Projection(f"{name}.weights_proj", heads, hidden))
        self._norm = [ctx.replicated(f"{name}.k_norm.{each}", size) for each in ("weight", "bias")]
        self._cache_index = ctx.cache(CacheNeed(1, size // 2, ctx.shape.dtype, ctx.block_size))
        self._size, self._interleaved = size, interleaved

    def claim(self) -> bool:
        """True for the first layer that asks, which is to run it."""
        is_first, self._is_claimed = not self._is_claimed, True
        return is_first

    def run(
        self, x: Tensor, low_rank: Tensor, angles: Angles | None, step: StepInput, count: int
    ) -> None:
        """Caches the keys of all tokens, and chooses for the first `count`."""
        assert angles is not None
        (cache, batch, places), size = step.layers[self._cache_index], self._size
        key = functional.layer_norm(self._key(x), (size,), *self._norm, 1e-6)
        key = rotated(key[:, None].float(), angles, interleaved=self._interleaved)[:, 0]
        cache[:, places // cache.shape[3], 0, places % cache.shape[3]] = torch.stack(
            key.chunk(2, 1)
        ).to(x.dtype)
        query = self._queries(low_rank).unflatten(1, (-1, size)).float()
        query, weights = (
            rotated(query, angles, interleaved=self._interleaved),
            self._weights(x).float(),
        )
        chosen = torch.full((count, self.top_k), -1, dtype=torch.int32, device=x.device)
        rows = torch.searchsorted(batch.query_starts[1:].long(), torch.arange(count), right=True)
        for token, row in enumerate(rows.tolist()):
            at = torch.arange(int(step.positions[token]) + 1)
            keys, _ = read_latents(cache, batch.block_table[batch.slots[row]], at, size, (1, 1))
            best = (weights[token] @ (query[token] @ keys.T).relu()).topk(min(len(at), self.top_k))
            chosen[token, : len(at)] = best.indices
        batch.memo[self] = chosen

    def chosen(self, step: StepInput) -> Tensor:
        """int32 [tokens, top k], as `LatentDecode` takes it."""
        return cast(Tensor, step.layers[self._cache_index].batch.memo[self])
