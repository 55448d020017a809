"""Attention for the rows that compute several tokens."""

from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.arguments import AttentionParams, PagedBatch
from vllm_rocm.kernels.tiles import Tiles, is_hopper_class, searched_tiles
from vllm_rocm.ops.common.attention import Attention
from vllm_rocm.ops.common.probe import Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import TRITON, RowRange, Site
from vllm_rocm.ops.common.torch_attention import attend


class PrefillAttention(Attention):
    NAME = "prefill_attention"
    CHANGES = (4,)

    @staticmethod
    def reference(
        query: Tensor, cache: Tensor, batch: PagedBatch, params: AttentionParams, out: Tensor
    ) -> None:
        attend(query, cache, batch, params, out, range(batch.num_decodes, len(batch.slots)))

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        return [Rival(TRITON, self.suits_triton(setup), setup.env.triton_prefill_attention)]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.prefill_attention import prefill_attention

        return prefill_attention

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[Tiles]:
        others = searched_tiles(device, [(64, 4), (128, 4), (128, 8)]) if search else []
        return [prompt_tiles(self, device), *others]

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        case = self.spread_case(inputs, [self.past_the_window(300), 70, 17], [140, 70, 2])
        typical = [4096, 1024, 512, 512]
        return self.probe_on(inputs, [case], typical, typical)


def prompt_tiles(attention: Attention, device: DeviceSpec) -> Tiles:
    if attention.dtype == "float32":
        return Tiles(queries=32, keys=16, warps=4, stages=1)
    if attention.row_bytes > 256:
        return Tiles(queries=64, keys=32, warps=4, stages=1)
    if device.matrix_instructions == "wmma":  # larger tiles spill registers on RDNA 3
        return Tiles(queries=128, keys=16, warps=8, stages=1)
    if is_hopper_class(device) or device.wave_width == 64:
        return Tiles(queries=128, keys=64, warps=4, stages=3 if is_hopper_class(device) else 1)
    return Tiles(queries=64, keys=32, warps=4, stages=3)
