"""The norm and rotation of queries and keys, and the write to the cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.kernels.arguments import Angles, HeadNorm, RopeParams, Rotation
from vllm_rocm.kernels.cases import FP8_TOLERANCE
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.encodings.fp8 import as_bytes, narrow
from vllm_rocm.ops.common.attention import CacheOperation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import TRITON, RowRange, Site
from vllm_rocm.ops.rms_norm import normalize

_PROBE_SCALES = (0.2, 0.5)  # under which every key fits, however large its norm's weights


@dataclass(frozen=True)
class RopeAndCache(CacheOperation):
    rotation: Rotation = "halves"
    head_norm: bool = False
    value_norm: bool = False
    rotated: int | None = None  # the leading dimensions of a head; None: all
    scales_queries: bool = False
    writes: bool = True  # False: the layer reads another's cache, and has only queries
    key_alone: bool = False  # one key and no value, for an index

    NAME = "rope_and_cache"
    CHANGES = (0, 2)

    @staticmethod
    def reference(
        qkv: Tensor, angles: Angles | None, cache: Tensor | None, places: Tensor, params: RopeParams
    ) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to the cache.

        qkv is [tokens, query, key and value heads, size], and a place is an int64: block * block
        size + offset. With no angles, nothing is rotated. With no cache, there are only queries.
        The tokens of qkv may lie apart. If the cache's heads are half as large, there is one key
        and no value, and each half of the cache takes half of that key.

        If a head's key or value does not fit in an FP8 cache, that whole key becomes NaN. Attention
        looks for NaN there, so the request fails rather than go on with clipped numbers.
        """
        kv_heads = 0 if cache is None else cache.shape[2]
        key_alone = cache is not None and cache.shape[4] < qkv.shape[2]
        heads = qkv.shape[1] - (1 if key_alone else 2 * kv_heads)
        x, value = qkv[:, : heads + kv_heads].float(), qkv[:, heads + kv_heads :]
        if (norm := params.norm) is not None:
            query = normalize(x[:, :heads], norm.query_weight.float() + norm.offset, norm.eps)
            key = normalize(x[:, heads:], norm.key_weight.float() + norm.offset, norm.eps)
            x = torch.cat([query, key], dim=1)
            value = normalize(value.float(), 1.0, norm.eps) if norm.of_values else value
        if angles is not None:
            x = rotated(x, angles, interleaved=params.interleaved)
        query, key, factor = x[:, :heads], x[:, heads:], angles.query_factor if angles else None
        qkv[:, :heads] = query if factor is None else query * factor[:, None, None]
        if cache is None:
            return
        blocks, offsets = places // cache.shape[3], places % cache.shape[3]
        if key_alone:
            key, value = key.chunk(2, dim=2)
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
        size, block_size = self.cache.head_size * (1 + self.key_alone), self.cache.block_size
        is_scaled = self.cache.is_scaled
        weights = inputs.random(size, seed=1), inputs.random(size, seed=2)
        params = RopeParams(
            HeadNorm(*weights, 1e-6, 1.0, self.value_norm) if self.head_norm else None,
            self.rotation == "interleaved",
            _PROBE_SCALES if is_scaled else (1.0, 1.0),
        )

        def arguments(cache: Tensor, places: Tensor) -> tuple[Any, ...]:
            tokens, kv_heads = len(places), self.cache.kv_heads if self.writes else 0
            qkv = inputs.random(tokens, self.heads + (1 if self.key_alone else 2 * kv_heads), size)
            turns = inputs.random(tokens, (self.rotated or size) // 2, seed=3).float() * 3
            factor = turns[:, 0].abs() + 1 if self.scales_queries else None
            angles = self.rotation and Angles(turns.cos(), turns.sin(), factor)
            return qkv, angles, cache if self.writes else None, places, params

        def outputs(kernel: Kernel) -> list[Tensor]:
            cache, places = self.large_cache(inputs), self.far_places(inputs)
            blocks, nan = places // block_size, inputs.random(1).fill_(math.nan).to(cache.dtype)
            as_bytes(cache)[:, blocks] = as_bytes(nan)
            qkv, *rest = arguments(cache, places)
            kernel(qkv, *rest)
            written = as_bytes(cache)[:, blocks, :, places % block_size].view(cache.dtype)
            return [qkv[:, : self.heads], written] if self.writes else [qkv]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            places = torch.arange(8192, device=inputs.device)
            qkv, *rest = arguments(self.empty_cache(inputs, 8192 // block_size), places)
            return [partial(kernel, qkv, *rest)], 2 * qkv.nbytes

        in_cache = FP8_TOLERANCE if is_scaled else inputs.tolerance
        return Probe(outputs, timed, (inputs.tolerance, in_cache)[: 1 + self.writes])

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        qkv, _, cache, places, _ = arguments
        pages = [] if cache is None else [written_pages(cache, places)]
        return [qkv[:, : self.heads], *(each.transpose(2, 3).flatten(0, 2) for each in pages)]


def written_pages(cache: Tensor, places: Tensor) -> Tensor:
    """Others may hold a recurrent state, whose bytes can read as NaN in the cache's type."""
    return cache.float()[:, (places // cache.shape[3]).unique()]


def rotated(x: Tensor, angles: Angles, *, interleaved: bool) -> Tensor:
    cos, sin, size = angles.cos[:, None], angles.sin[:, None], 2 * angles.cos.shape[1]
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    first, second = torch.unflatten(x[..., :size], -1, pairs).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2)
    return turned if size == x.shape[2] else torch.cat([turned, x[..., size:]], dim=-1)
