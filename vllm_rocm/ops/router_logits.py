"""A router's GEMM with its sums left in float32. Rounded, they would pick other experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.arguments import FoldedNorm
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import TRITON, RowRange, Site
from vllm_rocm.ops.rms_norm import normalize

_TILES = {(1, 4): 1, (5, 512): 16, (513, 0): 64}  # small ones, as a router has few outputs
_TOLERANCE = 1e-4  # matrix cores truncate their long sums. Rounding to 16 bits would be more.


@dataclass(frozen=True)
class RouterLogits(Operation):
    count: int
    hidden: int

    NAME = "router_logits"
    TRITON_FLAG = "triton_moe"

    @staticmethod
    def reference(x: Tensor, weight: Tensor) -> Tensor:
        return x.float() @ weight.float().T

    def row_ranges(self) -> list[RowRange]:
        return list(_TILES)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.router import router_logits

        return router_logits

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[int]:
        return [_TILES[site.rows]]

    def warm_up_tokens(self, site: Site) -> Sequence[int]:
        """A single token may go to `FoldedRouter`."""
        return [max(2, site.rows[0])] if site.rivals else []

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        x = inputs.random(site.typical_rows, self.hidden, seed=1)
        weight = inputs.random(self.count, self.hidden)

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            return [partial(kernel, x, weight)], x.nbytes + weight.nbytes

        few = x[: site.rows[0] + 2]
        return Probe(lambda kernel: [kernel(few, weight)], timed, _TOLERANCE)


@dataclass(frozen=True)
class FoldedRouter(Operation):
    """For one token, with the residual add and the norm before it, to save a launch."""

    count: int
    hidden: int

    NAME = "folded_router"
    OPTIONAL = True

    @staticmethod
    def reference(x: Tensor, weight: Tensor, norm: FoldedNorm) -> tuple[Tensor, Tensor]:
        """The logits, and the experts' input."""
        assert norm.residual is not None
        wide = torch.add(x, norm.residual, out=norm.stream).float()
        x = normalize(wide, norm.weight.float() + norm.offset, norm.eps).to(x.dtype)
        return RouterLogits.reference(x, weight), x

    def row_ranges(self) -> list[RowRange]:
        return [(1, 1)]

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        allowed = False not in (setup.env.triton_norm, setup.env.folded_gemm)
        return [Rival(TRITON, setup.runs_triton(self.dtype) and allowed, setup.env.triton_moe)]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.router import folded_router

        return folded_router

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        x, residual, gain = inputs.random(3, 1, self.hidden, seed=1)
        weight = inputs.random(self.count, self.hidden)
        norm = FoldedNorm(gain[0], 1e-5, residual, torch.empty_like(x))

        def outputs(kernel: Kernel) -> list[Matrix]:
            arguments = self.scratch_copy((x, weight, norm))
            return self.results(kernel(*arguments), arguments)

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            return [partial(kernel, x, weight, norm)], weight.nbytes

        return Probe(outputs, timed, inputs.tolerance)

    def scratch_copy(self, arguments: Sequence[Any]) -> list[Any]:
        x, weight, norm = arguments
        return [x, weight, replace(norm, stream=torch.zeros_like(x))]

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        return [*returned, arguments[2].stream]
