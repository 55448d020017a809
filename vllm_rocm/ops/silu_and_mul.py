"""SiLU of the gate, times the up projection."""

from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.arguments import SILU
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.ops.common.gated import GatedActivation, activated
from vllm_rocm.ops.common.probe import Kernel
from vllm_rocm.ops.common.setup import Setup


class SiluAndMul(GatedActivation):
    NAME = "silu_and_mul"
    FOLDS = True

    @staticmethod
    def reference(x: Tensor, form: Fp8Config | None) -> Matrix:
        return activated(SILU, x, form)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.activation import silu_and_mul

        return silu_and_mul
