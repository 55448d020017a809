"""GELU of the gate, in its tanh form, times the up projection."""

from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.arguments import GELU
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.ops.common.gated import GatedActivation, activated
from vllm_rocm.ops.common.probe import Kernel
from vllm_rocm.ops.common.setup import Setup


class GeluAndMul(GatedActivation):
    NAME = "gelu_and_mul"

    @staticmethod
    def reference(x: Tensor, form: Fp8Config | None) -> Matrix:
        return activated(GELU, x, form)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.activation import gelu_and_mul

        return gelu_and_mul
