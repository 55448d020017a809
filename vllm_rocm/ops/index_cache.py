"""The norm of an indexer's key, the rotation of queries and of the key, and the cache write."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from vllm_rocm.kernels.arguments import Angles
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.latents import IndexNorm
from vllm_rocm.ops.common.attention import CacheOperation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.rope_and_cache import rotated
from vllm_rocm.ops.turn_heads import random_angles


@dataclass(frozen=True)
class IndexCache(CacheOperation):
    """Each half of the cache has half of a key."""

    interleaved: bool

    NAME = "index_cache"
    TRITON_FLAG = "triton_indexer"
    CHANGES = (0, 3)

    @staticmethod
    def reference(
        query: Tensor, key: Tensor, angles: Angles, cache: Tensor, places: Tensor, norm: IndexNorm
    ) -> None:
        """Rotates the contiguous `query`, [tokens, heads, size], in place."""
        turn, size = partial(rotated, angles=angles, interleaved=norm.interleaved), cache.shape[3]
        query.copy_(turn(query.float()))
        key = layer_norm(
            key.float(), key.shape[1:], norm.weight.float(), norm.bias.float(), norm.eps
        )
        halves = torch.stack(turn(key[:, None])[:, 0].chunk(2, dim=1))
        cache[:, places // size, 0, places % size] = halves.to(cache.dtype)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.index_cache import index_cache

        return index_cache

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        size, block_size = 2 * self.cache.head_size, self.cache.block_size
        norm = IndexNorm(inputs.random(size), inputs.random(size, seed=1), 1e-6, self.interleaved)

        def arguments(cache: Tensor, places: Tensor) -> tuple[Any, ...]:
            key = inputs.random(len(places), size + self.heads, seed=2).add_(1)[:, :size]
            angles = random_angles(inputs, len(places), 2 * max(1, size // 4))
            query = inputs.random(len(places), self.heads, size)
            return query, key, angles, cache, places, norm

        def outputs(kernel: Kernel) -> list[Tensor]:
            cache, places = self.large_cache(inputs), self.far_places(inputs)
            cache[at := (slice(None), places // block_size, 0, places % block_size)] = 0
            kernel(*(made := arguments(cache, places)))
            return [made[0].flatten(0, 1), cache[at].transpose(0, 1)]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            places = torch.arange(8192, device=inputs.device)
            made = arguments(self.empty_cache(inputs, 8192 // block_size), places)
            return [partial(kernel, *made)], made[0].nbytes

        return Probe(outputs, timed, inputs.tolerance)

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        return [arguments[0], arguments[3].float().flatten(0, 3)]
