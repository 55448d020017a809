"""Attention of each token over a sink, its window, and some or all of the compressed entries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.config import DTYPE_BYTES
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.compressed import AttendArguments, Entries
from vllm_rocm.kernels.decode_split import parts_to_fill
from vllm_rocm.kernels.tiles import Tiles, has_hoppers_lds
from vllm_rocm.kernels.token_rows import slots_and_lens
from vllm_rocm.ops.common.attention import Attention, Lengths
from vllm_rocm.ops.common.latent import latent_tiles
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import TRITON, RowRange, Site, ranges_ending_at

_MOST_GATHERED = 2**24  # numbers that the reference holds at once
_MOST_SIZE = 512


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(Attention):
    entries: CacheNeed | None
    top_k: int = 0

    NAME = "compressed_attention"
    REFERENCE_WAITS = True

    @staticmethod
    def reference(*arguments: Any) -> Tensor:
        query, slots, lens, recent, compressed, chosen, params = AttendArguments(*arguments)
        assert params.sinks is not None
        ahead = partial(torch.arange, device=lens.device)
        positions = lens[:, None] - 1 - ahead(params.window)
        sources, outputs = [(recent, positions, positions >= 0)], []
        if compressed is not None:
            counts = lens[:, None] // compressed.every
            chosen = ahead(int(counts.max())).expand(len(lens), -1) if chosen is None else chosen
            sources.append((compressed, chosen, ahead(chosen.shape[1]) < counts))
        numbers = query.shape[2] * sum(indices.shape[1] for _, indices, _ in sources)
        for at in ahead(len(lens)).split(max(1, _MOST_GATHERED // numbers)):
            read = [held.read(slots[at], each[at] * real[at]) for held, each, real in sources]
            unseen = ~torch.cat([real[at] for _, _, real in sources], 1)
            keys = torch.cat(read, 1).masked_fill_(unseen[..., None], 0) * params.cache_scales[0]
            scores = query[at].float() @ keys.mT * params.scale
            sinks = params.sinks[:, None].expand(len(at), -1, 1)
            scores = torch.cat([scores.masked_fill_(unseen[:, None], -math.inf), sinks], 2)
            outputs.append((scores.softmax(2)[..., :-1] @ keys).to(query.dtype))
        return torch.cat(outputs)

    def row_ranges(self) -> list[RowRange]:
        return ranges_ending_at([16])

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        fits = 2 * self.cache.head_size <= _MOST_SIZE and setup.runs_triton(self.dtype)
        return [Rival(TRITON, fits, setup.env.triton_decode_attention)]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.compressed_attention import compressed_attention

        return partial(compressed_attention, programs=parts_to_fill(setup.device, 1))

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[Tiles]:
        shapes = latent_tiles(self, device, search=search)
        if self.dtype != "float32" and device.wave_width == 64 and self.heads >= 64:
            keys = 64 if self.cache.is_scaled else 32
            return [Tiles(64, keys, 8, 1, matrix_size=16, waves=2, score_dims=64), *shapes]
        if self.dtype != "float32" and device.matrix_instructions == "wmma" and self.heads >= 64:
            return [Tiles(64, 32, warps=16, stages=1, score_dims=64), shapes[1]]
        if self.cache.dtype.endswith("16") and device.doubles_operands:  # the others would spill
            return shapes[:1]
        if self.dtype != "float32" and has_hoppers_lds(device) and self.heads > 16:
            return [*shapes, Tiles(16, 64, warps=4, stages=3), Tiles(64, 64, warps=8, stages=2)]
        return shapes

    def scratch_bytes(self, tokens: int) -> int:
        """Its queries and results, which are far wider than the model."""
        return 5 * tokens * self.heads * self.cache.head_size * DTYPE_BYTES[self.dtype]

    def arguments(
        self, inputs: Inputs, lens: Lengths, new: Lengths, large: Sequence[bool] = (False, False)
    ) -> AttendArguments:
        """`large`: which of the two caches is as large as the real one."""
        cases = [self.case(inputs, lens, new)]
        if self.entries:
            cases.append(
                (own := replace(self, cache=self.entries, window=0)).case(inputs, lens, new)
            )
            cases[1] = own.spread(inputs, cases[1]) if large[1] else cases[1]
        cases[0] = self.spread(inputs, cases[0]) if large[0] else cases[0]
        (slots, seen), size = slots_and_lens(cases[0].batch, sum(new)), 2 * self.cache.head_size
        recent, *others = (Entries(case.cache, case.batch.block_table) for case in cases)
        compressed = chosen = None
        if need := self.entries:
            compressed = others[0]._replace(every=need.every, block_step=need.block_step)
        if need and self.top_k:
            index = torch.arange(self.top_k, device=seen.device)
            counts = seen[:, None] // need.every
            chosen = (index * 7919 % counts.clamp(min=1)).masked_fill_(index >= counts, -1).int()
        query = inputs.random(len(seen), self.heads + 1, size)[:, :-1]
        params = replace(cases[0].params, scale=size**-0.5)
        return AttendArguments(query, slots, seen, recent, compressed, chosen, params)

    def fits_prompt_graphs(self, kernel: str) -> bool:
        return False

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        every = self.entries.every if self.entries else 1
        lens = [self.window + every * (self.top_k + 70) + 3, self.window + 1, 1, every + 17]
        new = [1, 1, 1, 2 if site.rows[1] else 17]

        def outputs(kernel: Kernel) -> list[Tensor]:
            ways = (True, False), (False, True)
            return [kernel(*self.arguments(inputs, lens, new, large)) for large in ways]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            rows = 4 if site.rows[1] else 128
            given = self.arguments(inputs, [2048] * rows, [1] * rows)
            entries = min(2048 // every, self.top_k or 2048) if self.entries else 0
            return [partial(kernel, *given)], rows * (self.window + entries) * self.cache.head_bytes

        return Probe(outputs, timed, inputs.tolerance)
