"""Attention over the leading blocks that decoding rows share. The decode kernel takes it in."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.arguments import AttentionParams, PagedBatch
from vllm_rocm.kernels.cases import AttentionCase
from vllm_rocm.kernels.encodings.fp8 import as_bytes
from vllm_rocm.kernels.prefix_split import PrefixGroup
from vllm_rocm.kernels.tiles import PREFIX_QUERIES, Tiles, has_hoppers_lds, searched_tiles
from vllm_rocm.ops.common.attention import Attention, clones_of
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import ALL_ROWS, TRITON, RowRange, Site
from vllm_rocm.ops.common.torch_attention import capped
from vllm_rocm.ops.prefill_attention import usual_prompt_tiles


@dataclass(frozen=True)
class SharedPrefix(Attention):
    decode: Attention = field(kw_only=True)  # of the same layer

    NAME = "shared_prefix"
    OPTIONAL = True

    @staticmethod
    def before(decode: Attention) -> "SharedPrefix":
        return SharedPrefix(**vars(decode), decode=decode)

    @property
    def rows_per_read(self) -> int:
        return PREFIX_QUERIES // self.heads_per_kv_head

    @staticmethod
    def reference(query: Tensor, cache: Tensor, batch: PagedBatch, params: AttentionParams) -> None:
        """Only to check the kernel with. The reference decoding reads every context whole."""
        assert batch.shared is not None
        (outs, log_totals), block_size = batch.shared.results(query), cache.shape[3]
        for slot, start, end, first, count, index, *_ in batch.shared.pieces.tolist():
            rows, results = batch.shared.members[first : first + count].long().unbind(dim=1)
            at = torch.arange(start, end, device=query.device)
            blocks = batch.block_table[slot, at // block_size].long()
            key, value = (
                (
                    half[blocks, :, at % block_size].view(cache.dtype).float() * scale
                ).repeat_interleave(query.shape[1] // cache.shape[2], dim=1)
                for half, scale in zip(as_bytes(cache), params.cache_scales, strict=True)
            )
            scores = torch.einsum("qhd,khd->qhk", query[rows].float(), key) * params.scale
            scores = capped(scores, params.cap).double()  # ALiBi's bias may dwarf them
            if params.alibi_slopes is not None:
                distances = at + 1 - batch.seq_lens[rows, None, None]
                scores += params.alibi_slopes[:, None] * distances.double()
            weights = scores.softmax(dim=-1).float()
            outs[results + index] = torch.einsum("qhk,khd->qhd", weights, value)
            log_totals[results + index] = scores.logsumexp(dim=-1).float() / math.log(2)

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        has_a_taker = bool(setup.rank(*self.decode.rivals(setup, ALL_ROWS)))
        fits = self.suits_triton(setup) and has_a_taker and may_share_prefixes(self)
        return [Rival(TRITON, fits, setup.env.shared_prefix)]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.shared_prefix import shared_prefix

        return shared_prefix

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[Tiles]:
        programs = [(PREFIX_QUERIES, 2), (PREFIX_QUERIES, 4)]
        return [self._default_tiles(device), *(searched_tiles(device, programs) if search else [])]

    def _default_tiles(self, device: DeviceSpec) -> Tiles:
        """On AMD, it spills no register, and two waves fit on a SIMD."""
        tiles, has_wide_rows = partial(Tiles, PREFIX_QUERIES, stages=1), self.row_bytes > 256
        if self.has_widest_heads:
            return self._tiles_for_widest_heads(device)
        if has_wide_rows and self.dtype != "float32" and has_hoppers_lds(device):
            return tiles(32, warps=8, stages=3, one_loop=True)
        if device.wave_width == 64 and has_wide_rows:
            return tiles(16, warps=4, matrix_size=16, one_loop=True)
        if device.wave_width == 64:
            return tiles(32, warps=4, matrix_size=16)
        if device.matrix_instructions != "wmma":
            return replace(usual_prompt_tiles(self, device), queries=PREFIX_QUERIES, warps=4)
        if self.dtype == "float32":  # without matrix cores, a lane holds a query for each score
            return tiles(8, warps=16, one_loop=True)
        if has_wide_rows:
            return tiles(16, warps=16, waves=4, one_loop=True)
        return tiles(16, warps=4, one_loop=True)

    def _tiles_for_widest_heads(self, device: DeviceSpec) -> Tiles:
        tiles = partial(Tiles, PREFIX_QUERIES, one_loop=True)
        if device.wave_width == 64:
            return tiles(16, warps=8, stages=1, matrix_size=16, waves=2)
        if device.matrix_instructions == "wmma":
            return tiles(32, warps=16, stages=1, score_dims=64)
        if has_hoppers_lds(device) and not self.cache.is_scaled:  # widening takes registers
            return tiles(16, warps=8, stages=3)
        return replace(usual_prompt_tiles(self, device), queries=PREFIX_QUERIES)

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        case = sharing_case(self, inputs)
        assert case.batch.shared is not None
        used = int(case.batch.shared.pieces[:, 4].sum())

        def outputs(kernel: Kernel) -> list[Tensor]:
            return [each[:used].clone() for each in self.spread(inputs, case).run_prefixes(kernel)]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            groups = [PrefixGroup(list(range(first, first + 4)), 2048) for first in range(0, 32, 4)]
            many = self.case(inputs, [2049] * 32).sharing(groups, self.target_parts(inputs))
            calls: Calls = [
                partial(kernel, many.query, cache, many.batch, many.params)
                for cache in clones_of(many.cache, 4)
            ]
            return calls, many.cache.nbytes // 4

        return Probe(outputs, timed, inputs.tolerance)


def may_share_prefixes(attention: Attention) -> bool:
    """A window hides the start of a context, which is the part that is shared."""
    return 2 * attention.heads_per_kv_head <= PREFIX_QUERIES and not attention.window


def sharing_case(attention: Attention, inputs: Inputs) -> AttentionCase:
    case = attention.case(inputs, [700, 520, 600, 70, 513, 90])
    groups = [PrefixGroup([0, 2, 1, 4], 512), PrefixGroup([5, 3], 48)]
    return case.sharing(groups, min(attention.target_parts(inputs), 3))
