"""A router's GEMM with its sums left in float32. Rounded, they would pick other experts."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.cases import TOLERANCE
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import TRITON, RowRange, Site

_TILES = {(1, 4): 1, (5, 512): 16, (513, 0): 64}  # small ones, as a router has few outputs


@dataclass(frozen=True)
class RouterLogits(Operation):
    count: int
    hidden: int

    NAME = "router_logits"

    @staticmethod
    def reference(x: Tensor, weight: Tensor) -> Tensor:
        return x.float() @ weight.float().T

    def row_ranges(self) -> list[RowRange]:
        return list(_TILES)

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        return [Rival(TRITON, setup.runs_triton(self.dtype), setup.env.triton_moe)]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.routing import router_logits

        return router_logits

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[int]:
        return [_TILES[site.rows]]

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        x = inputs.random(site.typical_rows, self.hidden, seed=1)
        weight = inputs.random(self.count, self.hidden)

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            return [partial(kernel, x, weight)], x.nbytes + weight.nbytes

        few = x[: site.rows[0] + 2]
        return Probe(lambda kernel: [kernel(few, weight)], timed, TOLERANCE["float32"])
