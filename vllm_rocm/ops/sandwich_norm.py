"""The norm of a branch's output, the residual add, and the norm for the next branch."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.arguments import Sandwich
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe, unquantized
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.quantize import quantized
from vllm_rocm.ops.rms_norm import normalize


@dataclass(frozen=True)
class SandwichNorm(Operation):
    size: int
    form: Fp8Config | None = None

    NAME = "sandwich_norm"
    TRITON_FLAG = "triton_norm"
    CHANGES = (1,)

    @staticmethod
    def reference(
        x: Tensor, residual: Tensor | None, norms: Sandwich, form: Fp8Config | None
    ) -> Matrix:
        """The residual takes the sum in place. With none, x is itself the stream."""
        if residual is not None:
            branch = normalize(x.float(), norms.branch_weight.float() + norms.offset, norms.eps)
            x = residual.copy_((residual + branch) * norms.scalar)
        weight = norms.stream_weight.float() + norms.offset
        return quantized(normalize(x.float(), weight, norms.eps).to(x.dtype), form)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.norm import sandwich_norm

        return sandwich_norm

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        size, form, tolerance = self.size, self.form, inputs.tolerance_in(self.form)
        weights = inputs.random(size, seed=3), inputs.random(size, seed=4)
        norms = Sandwich(*weights, inputs.random(1).fill_(0.75), 1e-5, 1.0)

        def outputs(kernel: Kernel) -> list[Matrix]:
            x, residual = inputs.random(3, size, seed=1) * 4, inputs.random(3, size, seed=2)
            return [*(kernel(x, each, norms, form) for each in (None, residual)), residual]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            many, residual = inputs.random(8192, size), inputs.random(8192, size, seed=1)
            moved = 3 * many.nbytes + (many.numel() if form else many.nbytes)
            return [partial(kernel, many, residual, norms, form)], moved

        tolerances = (tolerance, tolerance, inputs.tolerance)
        return Probe(outputs, timed, tolerances, unquantized(self.reference))
