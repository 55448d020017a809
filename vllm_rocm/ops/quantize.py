"""Activations to FP8, where no norm or activation before the GEMM has done that."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.encodings.fp8 import Scaled, empty_activations, quantize_blocks
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe, unquantized
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site


@dataclass(frozen=True)
class Quantize(Operation):
    size: int
    form: Fp8Config

    NAME = "quantize"
    TRITON_FLAG = "triton_activation"
    quantizes = True

    @staticmethod
    def reference(x: Tensor, form: Fp8Config) -> Scaled:
        """With a scale for each token, or for each 128 of its numbers."""
        out, result = empty_activations(x, x.shape[1], form), quantize_blocks(x, 1, form)
        out.values.copy_(result.values)
        out.scales.copy_(result.scales)
        return out

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.activation import quantize

        return quantize

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        def outputs(kernel: Kernel) -> list[Matrix]:
            return [kernel(inputs.random(3, self.size), self.form)]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            many = inputs.random(8192, self.size)
            return [partial(kernel, many, self.form)], many.nbytes + many.numel()

        return Probe(outputs, timed, inputs.tolerance_in(self.form), unquantized(quantized))


def quantized(x: Tensor, form: Fp8Config | None) -> Matrix:
    return Quantize.reference(x, form) if form else x
