"""Attention for the rows that compute one token."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.arguments import AttentionParams, PagedBatch
from vllm_rocm.kernels.native import paged_attention
from vllm_rocm.kernels.tiles import Tiles, is_hopper_class, padded, searched_tiles
from vllm_rocm.ops.common.attention import Attention
from vllm_rocm.ops.common.probe import Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import NATIVE, TRITON, RowRange, Site, ranges_ending_at
from vllm_rocm.ops.common.torch_attention import attend
from vllm_rocm.ops.shared_prefix import SharedPrefix, may_share_prefixes, sharing_case


class DecodeAttention(Attention):
    NAME = "decode_attention"
    REFERENCE_WAITS = True
    CHANGES = (4,)

    @staticmethod
    def reference(
        query: Tensor, cache: Tensor, batch: PagedBatch, params: AttentionParams, out: Tensor
    ) -> None:
        attend(query, cache, batch, params, out, range(batch.num_decodes))

    @staticmethod
    def rows_of(arguments: Sequence[Any]) -> int:
        batch: PagedBatch = arguments[2]
        return batch.num_decodes

    def row_ranges(self) -> list[RowRange]:
        return ranges_ending_at([16])

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        suits_native = (
            setup.runs_native_matrices(self.dtype)
            and self.cache.head_size in (64, 128, 256, 512)
            and self.heads_per_kv_head <= 16
            and self.cache.block_size >= 16
            and not self.cap
        )
        return [
            Rival(NATIVE, suits_native, setup.env.native_attention),
            Rival(TRITON, self.suits_triton(setup), setup.env.triton_decode_attention),
        ]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        if name == NATIVE:
            return partial(paged_attention.decode_attention, library=setup.library())
        from vllm_rocm.kernels.triton.decode_attention import decode_attention

        return decode_attention

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[Tiles]:
        queries = padded(self.heads_per_kv_head)
        others = searched_tiles(device, [(queries, 2), (queries, 4)]) if search else []
        return [self._default_tiles(device, queries), *others]

    def _default_tiles(self, device: DeviceSpec, queries: int) -> Tiles:
        # On AMD, a turn of an FP8 cache takes twice the keys, or its softmax would cost too much.
        times, has_wide_rows = 2 if self.cache.is_scaled else 1, self.row_bytes > 256
        if device.matrix_instructions == "wmma":
            return self._tiles_for_wmma(device, queries, times)
        runs = 128 if queries > 32 else 0  # so many of the widest queries do not fit in registers
        if device.wave_width == 64 and self.has_widest_heads:
            return Tiles(queries, 32, warps=8, stages=1, matrix_size=16, waves=2, score_dims=runs)
        if device.wave_width == 64:
            warps = 8 if has_wide_rows and queries > 16 else 4
            return Tiles(queries, self._keys_in(16384 * times), warps, stages=1, matrix_size=16)
        if self.has_widest_heads and queries > 16:
            return Tiles(queries, 32, warps=8, stages=1, score_dims=runs)
        keys = self._keys_in(32768 if is_hopper_class(device) else 16384)
        warps = 8 if has_wide_rows and self.cache.is_scaled else 4  # widening takes registers
        return Tiles(queries, keys, warps, stages=3 if device.matrix_instructions else 1)

    def _tiles_for_wmma(self, device: DeviceSpec, queries: int, times: int) -> Tiles:
        """Larger tiles spill registers on RDNA 3. Queries that are loaded in runs take fewer."""
        size, has_wide_rows = self.cache.head_size, self.row_bytes > 256
        is_tight = device.doubles_operands and self.dtype != "float32"
        if self.has_widest_heads or (is_tight and has_wide_rows):
            most = self._keys_in(16384 if self.cap else 32768)  # a cap takes registers too
            most = most if self.cache.is_scaled else min(most, 32)  # and so does a shared prefix
            keys, warps = (most, 8) if queries == 16 else (32, 16)
            return Tiles(queries, keys, warps, stages=1, score_dims=64)
        if is_tight and self.cache.is_scaled and 64 < size < 128 and queries == 16:
            return Tiles(queries, 64, warps=4, stages=1, score_dims=32)  # runs skip the padding
        if is_tight and padded(size) > size:
            times = 1  # the masks take registers too
        runs = 64 if is_tight and self.cache.is_scaled and size == 128 else 0  # so does widening
        warps = 8 if has_wide_rows else 4
        return Tiles(queries, self._keys_in(8192 * times), warps, stages=1, score_dims=runs)

    def _keys_in(self, tile_bytes: int) -> int:
        return 16 if self.dtype == "float32" else min(128, max(16, tile_bytes // self.row_bytes))

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        # A merge takes up to 128 parts in a turn, and the shortest have 16 tokens.
        lens = [self.past_the_window(2300), 130, 33, 17, 15, *[1] * site.rows[0]]
        cases = self.split_cases(inputs, lens)
        if may_share_prefixes(self):
            cases.append(sharing_case(self, inputs))
            cases[-1].run_prefixes(SharedPrefix.reference)
        return self.probe_on(inputs, cases, [2048] * 4 if site.rows[1] else range(1536, 0, -12))
