"""Scales a branch's result by the logistic function of its gate."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site


@dataclass(frozen=True)
class SigmoidGate(Operation):
    size: int
    of_expert: bool = False  # a token has one logit, and the result joins the other experts'

    NAME = "sigmoid_gate"
    TRITON_FLAG = "triton_activation"

    @staticmethod
    def reference(x: Tensor, logits: Tensor, added: Tensor | None) -> Tensor:
        """`logits` has one column, or as many as x. Its rows may lie apart."""
        out = x * logits.float().sigmoid()
        return (out if added is None else out.add_(added)).to(x.dtype)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.activation import sigmoid_gate

        return sigmoid_gate

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        def arguments(tokens: int) -> tuple[Tensor, Tensor, Tensor | None]:
            x, added = inputs.random(2, tokens, self.size)
            wider = inputs.random(tokens, 2 * self.size, seed=1)
            return (x, wider[:, :1], added) if self.of_expert else (x, wider[:, : self.size], None)

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            many = arguments(4096)
            return [partial(kernel, *many)], 3 * many[0].nbytes

        return Probe(lambda kernel: [kernel(*arguments(3))], timed, inputs.tolerance)
