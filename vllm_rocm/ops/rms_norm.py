"""The residual add and RMS norm, with the result in the form that the next GEMM wants."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe, unquantized
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.quantize import quantized


@dataclass(frozen=True)
class RmsNorm(Operation):
    size: int
    form: Fp8Config | None = None

    NAME = "rms_norm"
    TRITON_FLAG = "triton_norm"
    CHANGES = (4,)

    @staticmethod
    def reference(
        x: Tensor,
        weight: Tensor,
        eps: float,
        offset: float,
        residual: Tensor | None,
        form: Fp8Config | None,
    ) -> Matrix:
        """With a residual, x is first added to it in place, and the sum is what is normalized."""
        if residual is not None:
            x = residual.add_(x)
        return quantized(normalize(x.float(), weight.float() + offset, eps).to(x.dtype), form)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.norm import rms_norm

        return rms_norm

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        size, form, tolerance = self.size, self.form, inputs.tolerance_in(self.form)
        weight, x = inputs.random(size), inputs.random(3, size, seed=1)

        def outputs(kernel: Kernel) -> list[Matrix]:
            residual = inputs.random(3, size, seed=2)
            alone = kernel(x, weight, 1e-5, 1.0, None, form)
            return [alone, kernel(x, weight, 1e-5, 0.0, residual, form), residual]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            many, residual = inputs.random(8192, size), inputs.random(8192, size, seed=1)
            moved = 3 * many.nbytes + (many.numel() if form else many.nbytes)
            return [partial(kernel, many, weight, 1e-5, 0.0, residual, form)], moved

        tolerances = (tolerance, tolerance, inputs.tolerance)
        return Probe(outputs, timed, tolerances, unquantized(self.reference))


def normalize(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight
