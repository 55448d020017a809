"""GELU of the gate, in its tanh form, times the up projection."""

from torch import Tensor
from torch.nn import functional

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.ops.common.gated import GatedActivation
from vllm_rocm.ops.common.probe import Kernel
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.quantize import quantized


class GeluAndMul(GatedActivation):
    NAME = "gelu_and_mul"

    @staticmethod
    def reference(x: Tensor, form: Fp8Config | None) -> Matrix:
        gate, up = x.chunk(2, dim=-1)
        return quantized(functional.gelu(gate, approximate="tanh").mul_(up), form)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.activation import gelu_and_mul

        return gelu_and_mul
