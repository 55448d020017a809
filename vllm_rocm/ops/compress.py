"""Caches an entry for each token that ends one: a softmax over tokens, a norm and a rotation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.kernels.cases import CACHE_SCALES, FP8_TOLERANCE
from vllm_rocm.kernels.compressed import CompressArguments, Entries, Pooling
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.encodings.fp8 import as_bytes, narrow
from vllm_rocm.kernels.token_rows import slots_and_lens
from vllm_rocm.ops.common.attention import Attention, Lengths
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.rms_norm import normalize
from vllm_rocm.ops.turn_heads import random_angles, turned_at_the_end


@dataclass(frozen=True, kw_only=True)
class Compress(Attention):
    rope_size: int
    kept: CacheNeed | None = None  # the tokens' values and gates, as far back as the window

    NAME = "compress"
    TRITON_FLAG = "triton_rope"
    REFERENCE_WAITS = True
    CHANGES = (2, 6)

    @property
    def variant(self) -> str:
        return ""

    @staticmethod
    def reference(*arguments: Any) -> None:
        given = CompressArguments(*arguments)
        x, angles, cache, places, block_size, pooling = given[:6]
        every, span, ends = pooling.every, pooling.span, torch.arange(len(x), device=x.device)
        if pooling.bias is not None:
            kept, kept_places, table, slots, lens = (each for each in given[6:] if each is not None)
            _write(kept, kept_places // block_size, kept_places % block_size, x)
            ends = ends[lens % every == 0]
            positions = lens[ends, None] - span + torch.arange(span, device=x.device)
            values, gates = (
                Entries(kept, table).read(slots[ends], positions.clamp(min=0)).chunk(2, 2)
            )
            gates = gates + pooling.bias.repeat(span // every, 1)
            both = torch.stack([values, gates.masked_fill_(positions[..., None] < 0, -math.inf)])
            both = both.unflatten(2, (-1, every)).unflatten(4, (span // every, -1))
            values, gates = both.diagonal(dim1=2, dim2=4).transpose(3, 4).flatten(2, 3)
            x = (values * gates.softmax(1)).sum(1)
        normalized = normalize(x.float(), pooling.weight.float(), pooling.eps)[:, None]
        angles = angles._replace(cos=angles.cos[ends], sin=angles.sin[ends])
        entries = turned_at_the_end(normalized, angles)[:, 0] / pooling.cache_scale
        _write(cache, places[ends] // block_size, places[ends] % block_size // every, entries)

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        given = CompressArguments(*arguments)
        blocks = as_bytes(given.cache)[:, given.places // given.block_size]
        return [blocks.view(given.cache.dtype).float().transpose(0, 1).flatten(1)]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.entries import compress

        return compress

    def arguments(self, inputs: Inputs, lens: Lengths, new: Lengths) -> CompressArguments:
        """Each token has a block of zeros to itself, somewhere in a large cache."""
        need, tokens, size = self.cache, sum(new), 2 * self.cache.head_size
        case = replace(self, cache=self.kept or need).case(inputs, lens, new)
        (slots, seen), table = slots_and_lens(case.batch, tokens), case.batch.block_table
        cache, index, row = self.large_cache(inputs, tokens), *_split(seen - 1, need.block_size)
        blocks = torch.arange(tokens, device=inputs.device) * (cache.shape[1] - 1) // (tokens - 1)
        as_bytes(cache)[:, blocks] = 0
        width = 2 * self.kept.head_size if self.kept else size
        bias = inputs.random(need.every, width // 2, seed=3).float() if self.kept else None
        scale = CACHE_SCALES[0] if need.is_scaled else 1.0
        pooling = Pooling(inputs.random(size) / 4, 1e-6, bias, scale)
        x = inputs.random(tokens, width + 16, seed=1)[:, 16:]
        kept = case.cache, table[slots, index] * need.block_size + row, table, slots, seen
        angles = random_angles(inputs, tokens, self.rope_size)
        places = blocks * need.block_size + row
        given = x, angles, cache, places, need.block_size, pooling
        return CompressArguments(*given, *kept) if self.kept else CompressArguments(*given)

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        every = self.cache.every
        lens, new = [5 * every, every + 1, every, 3 * every + 2], [1, 1, min(3, every), 5]

        def outputs(kernel: Kernel) -> list[Matrix]:
            kernel(*(given := self.arguments(inputs, lens, new)))
            return self.results(None, given)

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            given = self.arguments(inputs, [512], [512])
            return [partial(kernel, *given)], 2 * given.x.nbytes

        return Probe(outputs, timed, FP8_TOLERANCE if self.cache.is_scaled else inputs.tolerance)


def _split(positions: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    return positions // block_size, positions.long() % block_size


def _write(cache: Tensor, blocks: Tensor, rows: Tensor, x: Tensor) -> None:
    halves = torch.stack(x.chunk(2, dim=1))
    halves = narrow(halves, cache.dtype) if cache.itemsize == 1 else halves.to(cache.dtype)
    as_bytes(cache)[:, blocks, 0, rows] = as_bytes(halves)
