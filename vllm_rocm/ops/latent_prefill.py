"""Attention of prompts over latents, which kernels expand to keys and values, a chunk at a time."""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.config import DTYPE_BYTES
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.arguments import AttentionParams, PagedBatch
from vllm_rocm.kernels.cases import AttentionCase
from vllm_rocm.kernels.latents import read_latents
from vllm_rocm.kernels.tiles import Tiles, has_hoppers_lds, searched_tiles
from vllm_rocm.ops.common.latent import LatentOperation, attend_latents
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import TRITON, RowRange, Site

# Expanding a key costs as much as so many tokens lose by reading it as a latent.
TOKENS_AN_EXPANSION = 48
_MOST_SCORES = 2**24  # of the reference, at once
_ROOM_BYTES, _MOST_KEYS, _PROBE_KEYS = 320 * 2**20, 2**15, 200  # of what is expanded at once


@dataclass(frozen=True, kw_only=True)
class LatentPrefill(LatentOperation):
    top_k: int = 0  # of sparse attention, whose longer prompts do not come here

    NAME = "latent_prefill"
    CHANGES = (6,)

    @staticmethod
    def reference(
        query: Tensor,
        cache: Tensor,
        batch: PagedBatch,
        params: AttentionParams,
        up: Tensor,
        most_keys: int,
        out: Tensor,
    ) -> None:
        """Fills the tokens after the decodes. The host's lengths of prompts must be exact.

        query is [tokens, heads, nope and rope size], and `up` [heads, nope and value size, rank].
        """
        first, nope = batch.num_decodes, up.shape[1] - out.shape[2]
        to_keys, to_values = up.float().tensor_split([nope], dim=1)
        for row, (count, length) in enumerate(batch.prompt_sizes, first):
            at = torch.arange(length, device=out.device)
            blocks = batch.block_table[batch.slots[row]]
            held = read_latents(cache, blocks, at, up.shape[2], params.cache_scales)
            for some in at[-count:].split(max(1, _MOST_SCORES // (len(up) * length))):
                tokens, first = slice(first, first + len(some)), first + len(some)
                plain, turned = query[tokens].float().tensor_split([nope], dim=2)
                absorbed = torch.einsum("thn,hnr->thr", plain, to_keys)
                found = attend_latents(absorbed, turned, *held, params.scale, at <= some[:, None])
                out[tokens] = torch.einsum("thr,hvr->thv", found, to_values)

    @property
    def most_keys(self) -> int:
        """That are expanded at once."""
        return min(_MOST_KEYS, _ROOM_BYTES // self._key_bytes)

    @property
    def _key_bytes(self) -> int:
        shape = self.shape
        numbers = shape.heads * (shape.nope_size + shape.value_size) + shape.rank + shape.rope_size
        return numbers * DTYPE_BYTES[self.dtype]

    def scratch_bytes(self, tokens: int) -> int:
        return self.most_keys * self._key_bytes

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        return [Rival(TRITON, self.suits_triton(setup), setup.triton_prompts(has_fused=False))]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.latent_prefill import latent_prefill

        return partial(latent_prefill, chiplets=setup.device.chiplets)

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[Tiles]:
        has_wide_values = self.shape.value_size > 128
        if self.dtype == "float32":
            return [Tiles(32, 16, warps=4, stages=1, one_loop=True)]
        if device.wave_width == 64:
            tiles = partial(Tiles, 128, stages=1, waves=2)
            other = tiles(64, warps=8, matrix_size=16, one_loop=has_wide_values)
            shapes = [tiles(32, warps=8, matrix_size=16), other]
        elif device.matrix_instructions == "wmma":  # more queries would spill
            queries = (32 if device.doubles_operands else 64) if has_wide_values else 128
            tiles = partial(Tiles, warps=8, stages=1, one_loop=True)
            other = tiles(2 * queries, 16) if has_wide_values else tiles(queries, 32)
            shapes = [tiles(queries, 16), other]
        elif has_hoppers_lds(device):
            shapes = [Tiles(128, 64, warps=8, stages=2 if has_wide_values else 3)]
        else:
            shapes = [Tiles(64, 32, warps=8 if has_wide_values else 4, stages=2)]
        others = searched_tiles(device, [(64, 4), (128, 8)])
        if device.platform == "rocm":  # more stages or keys would spill
            sizes = itertools.product((64, 128), (16, 32))
            others = [replace(shapes[0], queries=q, keys=k, warps=q // 16) for q, k in sizes]
        return shapes + (others if search else [])

    def warm_up_prompts(self) -> Sequence[int]:
        """The longest that are not expanded, and the longest that are."""
        return [TOKENS_AN_EXPANSION, self.top_k or sys.maxsize]

    def arguments(self, inputs: Inputs, case: AttentionCase, most_keys: int) -> tuple[Any, ...]:
        shape, tokens = self.shape, len(case.query)
        query = inputs.random(tokens, self.heads, size := shape.nope_size + shape.rope_size)
        up = inputs.random(self.heads, shape.nope_size + shape.value_size, shape.rank, seed=1)
        params = replace(case.params, scale=size**-0.5)
        out = query.new_zeros(tokens, self.heads, shape.value_size)
        return (
            query,
            case.cache,
            replace(case.batch, memo={}),
            params,
            up * shape.rank**-0.5,
            most_keys,
            out,
        )

    def fits_prompt_graphs(self, kernel: str) -> bool:
        return False

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        case = self.case(inputs, [9, 450, 70, 17], [1, 140, 70, 2])

        def outputs(kernel: Kernel) -> list[Tensor]:
            kernel(*(arguments := self.arguments(inputs, self.spread(inputs, case), _PROBE_KEYS)))
            return [arguments[-1]]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            case = self.case(inputs, [4096, 2048, 1024, 512], [4096, 256, 1024, 512])
            arguments = self.arguments(inputs, case, self.most_keys)
            return [partial(kernel, *arguments)], arguments[0].nbytes + arguments[-1].nbytes

        return Probe(outputs, timed, inputs.tolerance, in_graphs=False)
