"""The norm of a latent, the rotation of queries and of the key, and the write to the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.kernels.arguments import Angles
from vllm_rocm.kernels.cases import CACHE_SCALES, FP8_TOLERANCE
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.encodings.fp8 import as_bytes, narrow
from vllm_rocm.kernels.latents import LatentNorm
from vllm_rocm.ops.common.latent import LatentOperation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import TRITON, RowRange, Site
from vllm_rocm.ops.rms_norm import normalize
from vllm_rocm.ops.rope_and_cache import rotated, written_pages
from vllm_rocm.ops.turn_heads import random_angles


@dataclass(frozen=True, kw_only=True)
class LatentCache(LatentOperation):
    interleaved: bool
    rotates: bool = True

    NAME = "latent_cache"
    CHANGES = (0, 3)

    @staticmethod
    def reference(
        turned: Tensor,
        kv: Tensor,
        angles: Angles | None,
        cache: Tensor,
        places: Tensor,
        norm: LatentNorm,
    ) -> None:
        """Rotates `turned` [tokens, heads, rope size] in place. kv is [tokens, rank + that]."""
        latent, key = kv.float().tensor_split([len(norm.weight)], dim=1)
        if angles is not None:
            turn = partial(rotated, angles=angles, interleaved=norm.interleaved)
            turned.copy_(turn(turned.float()))
            key = turn(key[:, None])[:, 0]
        parts = normalize(latent, norm.weight.float(), norm.eps), key
        scaled = (part / scale for part, scale in zip(parts, norm.cache_scales, strict=True))
        halves = torch.cat([torch.stack(part.chunk(2, dim=1)) for part in scaled], dim=2)
        halves = narrow(halves, cache.dtype) if cache.itemsize == 1 else halves.to(cache.dtype)
        as_bytes(cache)[:, places // cache.shape[3], 0, places % cache.shape[3]] = as_bytes(halves)

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        return [Rival(TRITON, self.suits_triton(setup), setup.env.triton_rope)]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.latent_cache import latent_cache

        return latent_cache

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        shape, block_size, is_scaled = self.shape, self.cache.block_size, self.cache.is_scaled
        weight, scales = inputs.random(shape.rank) / 4, CACHE_SCALES if is_scaled else (1.0, 1.0)
        norm = LatentNorm(weight, 1e-6, self.interleaved, scales)

        def arguments(cache: Tensor, places: Tensor) -> tuple[Any, ...]:
            query = inputs.random(len(places), self.heads, shape.nope_size + shape.rope_size)
            kv = inputs.random(len(places), shape.rank + shape.rope_size, seed=1)
            angles = random_angles(inputs, len(places), shape.rope_size) if self.rotates else None
            return query[..., shape.nope_size :], kv, angles, cache, places, norm

        def outputs(kernel: Kernel) -> list[Tensor]:
            cache, places = self.large_cache(inputs), self.far_places(inputs)
            at = slice(None), places // block_size, 0, places % block_size
            as_bytes(cache)[at] = 0
            kernel(*(made := arguments(cache, places)))
            return [made[0], as_bytes(cache)[at].view(cache.dtype).flatten(0, 1)]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            places = torch.arange(8192, device=inputs.device)
            made = arguments(self.empty_cache(inputs, 8192 // block_size), places)
            return [partial(kernel, *made)], 2 * (made[0].nbytes + made[1].nbytes)

        in_cache = FP8_TOLERANCE if is_scaled else inputs.tolerance
        return Probe(outputs, timed, (inputs.tolerance, in_cache))

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        return [arguments[0], written_pages(*arguments[3:5]).flatten(0, 3)]
