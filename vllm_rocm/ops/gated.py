"""A gated activation. It takes [tokens, gate and up] and the form of the result."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn import functional

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.arguments import SILU, Gate
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe, unquantized
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.quantize import quantized


def activated(how: Gate, x: Tensor, form: Fp8Config | None) -> Matrix:
    gate, up = x.chunk(2, dim=-1)
    if how.kind == "clamped":
        gate, up = gate.clamp(max=how.limit), up.clamp(-how.limit, how.limit) + how.shift
        out = gate * (gate * how.alpha).sigmoid_()
    elif how.kind == "soft":
        out = how.limit * (gate / how.limit).tanh_() * gate.sigmoid()
        up = how.up_limit * (up / how.up_limit).tanh_() if how.up_limit else up
    elif how.kind == "gelu":
        out = functional.gelu(gate, approximate="tanh")
    else:
        out = functional.silu(gate)
    return quantized(out.mul_(up), form)


@dataclass(frozen=True)
class GatedActivation(Operation):
    size: int  # of the result
    form: Fp8Config | None = None
    gate: Gate = SILU

    TRITON_FLAG = "triton_activation"

    @property
    def name(self) -> str:
        return f"{self.gate.kind}_and_mul"

    def reference(self, x: Tensor, form: Fp8Config | None) -> Matrix:
        return activated(self.gate, x, form)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.activation import activate

        return partial(activate, self.gate)

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        def outputs(kernel: Kernel) -> list[Matrix]:
            return [kernel(inputs.random(3, 2 * self.size), self.form)]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            many = inputs.random(4096, 2 * self.size)
            written = (many.numel() if self.form else many.nbytes) // 2
            return [partial(kernel, many, self.form)], many.nbytes + written

        return Probe(outputs, timed, inputs.tolerance_in(self.form), unquantized(self.reference))
