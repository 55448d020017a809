"""The norm and rotation of queries and keys, and the write to the cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.kernels.arguments import Angles, HeadNorm, RopeParams, Rotation
from vllm_rocm.kernels.cases import CACHE_SCALES, FP8_TOLERANCE
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.encodings.fp8 import as_bytes, narrow
from vllm_rocm.ops.common.attention import CacheOperation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import TRITON, RowRange, Site
from vllm_rocm.ops.rms_norm import normalize


@dataclass(frozen=True)
class RopeAndCache(CacheOperation):
    rotation: Rotation = "halves"
    head_norm: bool = False

    NAME = "rope_and_cache"
    CHANGES = (0, 2)

    @staticmethod
    def reference(
        qkv: Tensor, angles: Angles | None, cache: Tensor, places: Tensor, params: RopeParams
    ) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to the cache.

        qkv is [tokens, query, key and value heads, size], and a place is an int64: block * block
        size + offset. With no angles, nothing is rotated.

        If a head's key or value does not fit in an FP8 cache, that whole key becomes NaN. Attention
        looks for NaN there, so the request fails rather than go on with clipped numbers.
        """
        kv_heads, block_size = cache.shape[2:4]
        heads = qkv.shape[1] - 2 * kv_heads
        x = qkv[:, : heads + kv_heads].float()
        if (norm := params.norm) is not None:
            query = normalize(x[:, :heads], norm.query_weight, norm.eps)
            x = torch.cat([query, normalize(x[:, heads:], norm.key_weight, norm.eps)], dim=1)
        if angles is not None:
            cos, sin = angles[0][:, None], angles[1][:, None]
            pairs, axis = ((-1, 2), -1) if params.interleaved else ((2, -1), -2)
            first, second = x.unflatten(-1, pairs).unbind(axis)
            turned = [first * cos - second * sin, second * cos + first * sin]
            x = torch.stack(turned, axis).flatten(-2)
        qkv[:, :heads] = x[:, :heads]
        blocks, offsets = places // block_size, places % block_size
        key, value = x[:, heads:], qkv[:, heads + kv_heads :]
        if cache.itemsize == 1:
            key, value = key / params.cache_scales[0], value.float() / params.cache_scales[1]
            fits = key.abs().maximum(value.abs()) <= torch.finfo(cache.dtype).max
            key = key.where(fits.all(dim=-1, keepdim=True), torch.nan)
            key, value = narrow(key, cache.dtype), narrow(value, cache.dtype)
        for half, rows in zip(as_bytes(cache), (key, value), strict=True):
            half[blocks, :, offsets] = as_bytes(rows.to(cache.dtype))

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        fits = setup.runs_triton(self.dtype) and self.cache.head_size % 2 == 0
        return [Rival(TRITON, fits, setup.env.triton_rope)]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.rope import rope_and_cache

        return rope_and_cache

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        size, block_size = self.cache.head_size, self.cache.block_size
        is_scaled = self.cache.is_scaled
        weights = inputs.random(size, seed=1), inputs.random(size, seed=2)
        params = RopeParams(
            HeadNorm(*weights, 1e-6) if self.head_norm else None,
            self.rotation == "interleaved",
            CACHE_SCALES if is_scaled else (1.0, 1.0),
        )

        def arguments(cache: Tensor, places: Tensor) -> tuple[Any, ...]:
            qkv = inputs.random(len(places), self.heads + 2 * self.cache.kv_heads, size)
            angles = inputs.random(len(places), size // 2, seed=3).float() * 3
            return qkv, self.rotation and (angles.cos(), angles.sin()), cache, places, params

        def outputs(kernel: Kernel) -> list[Tensor]:
            cache = self.large_cache(inputs)
            last = inputs.cache_blocks * block_size - 1
            places = torch.tensor([0, last // 2, last], device=inputs.device).unique()
            blocks, nan = places // block_size, inputs.random(1).fill_(math.nan).to(cache.dtype)
            as_bytes(cache)[:, blocks] = as_bytes(nan)
            qkv, *rest = arguments(cache, places)
            kernel(qkv, *rest)
            written = as_bytes(cache)[:, blocks, :, places % block_size].view(cache.dtype)
            return [qkv[:, : self.heads], written]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            places = torch.arange(8192, device=inputs.device)
            qkv, *rest = arguments(self.empty_cache(inputs, 8192 // block_size), places)
            return [partial(kernel, qkv, *rest)], 2 * qkv.nbytes

        in_cache = FP8_TOLERANCE if is_scaled else inputs.tolerance
        return Probe(outputs, timed, (inputs.tolerance, in_cache))

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        qkv, cache = arguments[0], arguments[2]
        return [qkv[:, : self.heads], cache.float().transpose(2, 3).flatten(0, 2)]
