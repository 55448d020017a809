"""Attention for the rows that compute several tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels import fused_attention
from vllm_rocm.kernels.arguments import AttentionParams, PagedBatch
from vllm_rocm.kernels.tiles import Tiles, has_hoppers_lds, is_hopper_class, searched_tiles
from vllm_rocm.ops.common.attention import Attention
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import FUSED, TRITON, RowRange, Site
from vllm_rocm.ops.common.torch_attention import attend

_SHORT_ROWS = (1, 512)
# Lengths and new tokens of the steps that are timed.
_SHORT_STEPS = [([length], [length]) for length in (16, 48, 100, 200)]
_SHORT_STEPS += [([2048] * 8, [64] * 8)]  # after cached prefixes
_LONG_STEPS = [([2048] * 8, [128] * 8), ([4096, 1024, 512, 512], [4096, 1024, 512, 512])]


@dataclass(frozen=True)
class PrefillAttention(Attention):
    two_way: bool = False

    NAME = "prefill_attention"
    CHANGES = (4,)

    @staticmethod
    def reference(
        query: Tensor, cache: Tensor, batch: PagedBatch, params: AttentionParams, out: Tensor
    ) -> None:
        attend(query, cache, batch, params, out, range(batch.num_decodes, len(batch.slots)))

    def sites(self, setup: Setup) -> Iterator[Site]:
        """Short steps choose for themselves, since only Triton's kernel lets them run in graphs."""
        (for_all,) = super().sites(setup)
        yield for_all
        if {TRITON, FUSED} <= {*for_all.rivals}:
            yield replace(for_all, rows=_SHORT_ROWS, yields_to_pins=True)

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        # On ROCm, torch refuses ALiBi, and places a window as if no chunk had a context.
        suits_fused = (
            setup.device.runs_fused_attention
            and self.dtype != "float32"
            and self.cache.head_size in range(8, 257, 8)
            and not (self.window or self.alibi or self.sinks or self.cap or self.two_way)
        )
        return [
            Rival(TRITON, self.suits_triton(setup), setup.triton_prompts(has_fused=suits_fused)),
            Rival(FUSED, suits_fused, setup.env.fused_attention),
        ]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        if name == FUSED:
            return fused_attention.prefill_attention
        from vllm_rocm.kernels.triton.prefill_attention import prefill_attention

        return partial(prefill_attention, chiplets=setup.device.chiplets)

    def warm_up_prompts(self) -> list[int]:
        return [_SHORT_ROWS[1] + 1]

    def fits_prompt_graphs(self, kernel: str) -> bool:
        return kernel.startswith(TRITON)

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[Tiles]:
        others = searched_tiles(device, [(64, 4), (128, 4), (128, 8)]) if search else []
        return [*_proposals(self, device), *others]

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        case = self.case(inputs, [self.past_the_window(300), 70, 17], [140, 70, 2])
        cases = [case, case.two_way(90)] if self.two_way else [case]
        cases.append(case.of_last_tokens())  # a vendor's kernel has other code for single queries

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            sizes = _SHORT_STEPS if site.rows == _SHORT_ROWS else _LONG_STEPS
            steps = [self.case(inputs, *lengths) for lengths in sizes]
            calls: Calls = [
                partial(
                    kernel, s.query, s.cache, s.batch, s.params, s.query.new_empty(s.query.shape)
                )
                for s in steps
            ]
            return calls, sum(s.cache.nbytes + 2 * s.query.nbytes for s in steps) // len(steps)

        return Probe(partial(self.outputs, inputs, cases), timed, inputs.tolerance, in_graphs=False)


def usual_prompt_tiles(attention: Attention, device: DeviceSpec) -> Tiles:
    """For a card with neither MFMA nor WMMA."""
    if attention.dtype == "float32":
        return Tiles(queries=32, keys=16, warps=4, stages=1)
    if attention.has_widest_heads:
        return Tiles(64, 32, warps=8, stages=1, one_loop=True, score_dims=128, value_dims=256)
    if attention.row_bytes > 256:
        return Tiles(queries=64, keys=32, warps=4, stages=1)
    if is_hopper_class(device):
        return Tiles(queries=128, keys=64, warps=4, stages=3)
    return Tiles(queries=64, keys=32, warps=4, stages=3)


def _proposals(attention: Attention, device: DeviceSpec) -> list[Tiles]:
    """The default, which spills no register, and then those that a first start times against it."""
    if device.wave_width == 64:
        return _for_mfma(attention, device)
    if device.matrix_instructions == "wmma":
        return _for_wmma(attention, device)
    if attention.dtype != "float32" and has_hoppers_lds(device):
        if attention.row_bytes > 256:
            return _for_wide_heads_on_hopper(attention)
        # Sixteen warps on a unit, so that some multiply while others work out their weights.
        tiles = partial(Tiles, 128, warps=8, stages=3, registers=128)
        if attention.row_bytes == 256:
            return [tiles(64, masks_edges=attention.window > 0)]
        if attention.dtype == "bfloat16" and not attention.window:
            return [tiles(64 if attention.cache.is_scaled else 128)]
    return [usual_prompt_tiles(attention, device)]


def _for_wide_heads_on_hopper(attention: Attention) -> list[Tiles]:
    """Each four warps have 64 queries and 256 dimensions of their results. The queries and two
    turns of keys and values fill the shared memory. Widening leaves no registers for two loops.
    """
    is_scaled = attention.cache.is_scaled
    tiles = partial(Tiles, 128, warps=8, stages=3, one_loop=is_scaled)
    if attention.has_widest_heads:
        return [tiles(32, value_dims=256)]
    if is_scaled:
        return [tiles(32)]
    if attention.window:  # the second spills a few registers with Triton 3.9
        return [tiles(32, stages=5, masks_edges=True), tiles(64, masks_edges=True)]
    return [tiles(64)]


def _for_mfma(attention: Attention, device: DeviceSpec) -> list[Tiles]:
    """Two waves fit on a SIMD. A wave with 16 queries needs the small MFMA, or it repeats work."""
    tiles = partial(Tiles, stages=1, waves=2)
    if attention.dtype == "float32":
        return [tiles(32, 16, warps=4)]
    keys = 32 if attention.cache.is_scaled else 64  # widening takes registers
    if attention.has_widest_heads:
        tiles = partial(tiles, warps=8, matrix_size=16, one_loop=True)
        return [tiles(64, 16), tiles(64, 32), tiles(128, 16, score_dims=128)]
    if attention.row_bytes > 256:
        if device.arch == "gfx90a":  # which runs out of registers first
            tiles, keys = partial(tiles, tracks_top=True), 32 if attention.cap else keys
        return [tiles(128, keys // 2, warps=8, matrix_size=16)]
    eight_waves = tiles(128, keys, warps=8, matrix_size=16)
    if attention.row_bytes > 128:
        return [eight_waves, tiles(128, 32, warps=4), tiles(256, 32, warps=8)]
    return [tiles(128, keys, warps=4), eight_waves]


def _for_wmma(attention: Attention, device: DeviceSpec) -> list[Tiles]:
    """Triton gives each loop a copy of the queries, for which RDNA 3 has no room."""
    tiles = partial(Tiles, keys=16, warps=8, stages=1, waves=2, one_loop=True)
    is_scaled = attention.cache.is_scaled
    if attention.dtype == "float32":
        return [tiles(16)]
    if attention.has_widest_heads:
        return [tiles(64, keys=32, warps=16, waves=0, score_dims=64)]
    if attention.row_bytes > 256 and device.doubles_operands:  # more warps, fewer results in each
        return [tiles(64, keys=32, warps=16) if is_scaled else tiles(32, warps=16), tiles(64)]
    if attention.row_bytes > 256:
        return [tiles(64), tiles(128)]
    if attention.row_bytes > 128 and device.doubles_operands:
        return [tiles(128, waves=0), tiles(128, one_loop=False), tiles(128, keys=32)]
    return [tiles(128, waves=0, one_loop=False), tiles(128, keys=32)]
