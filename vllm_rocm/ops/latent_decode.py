"""Attention of single tokens over latents, with the up-projections absorbed on either side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.cases import AttentionCase
from vllm_rocm.kernels.latents import DecodeArguments, read_latents
from vllm_rocm.kernels.native import latent_attention
from vllm_rocm.kernels.tiles import Tiles
from vllm_rocm.ops.common.attention import clones_of
from vllm_rocm.ops.common.latent import LatentOperation, attend_latents, latent_tiles
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import NATIVE, TRITON, RowRange, Site, ranges_ending_at


@dataclass(frozen=True, kw_only=True)
class LatentDecode(LatentOperation):
    top_k: int = 0  # of sparse attention

    NAME = "latent_decode"
    REFERENCE_WAITS = True
    CHANGES = (6,)

    @staticmethod
    def reference(*arguments: Any) -> None:
        query, turned, cache, batch, params, chosen, out = DecodeArguments(*arguments)
        for row, length in enumerate(batch.seq_lens[: batch.num_decodes].tolist()):
            seen = (
                torch.arange(length, device=out.device) if chosen is None else chosen[row, :length]
            )
            blocks = batch.block_table[batch.slots[row]]
            held = read_latents(cache, blocks, seen, out.shape[2], params.cache_scales)
            out[row] = attend_latents(query[row], turned[row], *held, params.scale)

    def row_ranges(self) -> list[RowRange]:
        return ranges_ending_at([16])

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        suits_native = (
            setup.runs_native_matrices(self.dtype)
            and (self.shape.rank, self.shape.rope_size) == (512, 64)
            and self.cache.block_size >= 16
            and self.shape.nope_size % 8 == 0  # or the turned part of a query is not aligned
        )
        return [
            Rival(NATIVE, suits_native, setup.env.native_attention),
            Rival(TRITON, self.suits_triton(setup), setup.env.triton_decode_attention),
        ]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        if name == NATIVE:
            return partial(latent_attention.latent_decode, library=setup.library())
        from vllm_rocm.kernels.triton.latent_decode import latent_decode

        return latent_decode

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[Tiles]:
        return latent_tiles(self, device, search=search)

    def arguments(self, inputs: Inputs, case: AttentionCase) -> DecodeArguments:
        """With the strides that a model gives them, and choices that are not in order."""
        shape, lens, chosen = self.shape, case.batch.seq_lens, None
        query = inputs.random(self.heads, len(lens), shape.rank).transpose(0, 1)
        whole = inputs.random(len(lens), self.heads, shape.nope_size + shape.rope_size, seed=1)
        if self.top_k:
            index = torch.arange(self.top_k, device=lens.device)
            chosen = (index * 7919 % lens[:, None]).masked_fill_(index >= lens[:, None], -1).int()
        params, out = replace(case.params, scale=self.scale), query.new_full(query.shape, torch.nan)
        turned = whole[..., shape.nope_size :]
        return DecodeArguments(query, turned, case.cache, case.batch, params, chosen, out)

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        lens = [2300, 130, 33, 17, 15, *[1] * site.rows[0]]
        cases = self.split_cases(inputs, lens)

        def output(kernel: Kernel, case: AttentionCase) -> Tensor:
            kernel(*(arguments := self.arguments(inputs, self.spread(inputs, case))))
            return arguments.out

        typical = [2048] * 4 if site.rows[1] else range(3072, 0, -24)
        return Probe(
            lambda kernel: [output(kernel, each) for each in cases],
            partial(self.timed, inputs, typical),
            inputs.tolerance,
        )

    def timed(self, inputs: Inputs, lens: Sequence[int], kernel: Kernel) -> tuple[Calls, int]:
        arguments = self.arguments(inputs, self.case(inputs, lens))
        caches = clones_of(arguments.cache, 16)
        read = sum(min(length, self.top_k or length) for length in lens)
        calls: Calls = [partial(kernel, *arguments._replace(cache=each)) for each in caches]
        return calls, read * self.cache.bytes_per_token
