"""Keeps logits within a cap: each becomes cap * tanh(logit / cap)."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.common.torch_attention import capped

_PROBE_CAP = 2.0


@dataclass(frozen=True)
class CapLogits(Operation):
    size: int  # of one rank

    NAME = "cap_logits"
    TRITON_FLAG = "triton_activation"

    @staticmethod
    def reference(logits: Tensor, cap: float) -> Tensor:
        return capped(logits.float(), cap).to(logits.dtype)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.activation import cap_logits

        return cap_logits

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        def timed(kernel: Kernel) -> tuple[Calls, int]:
            many = inputs.random(256, self.size)
            return [partial(kernel, many, _PROBE_CAP)], 2 * many.nbytes

        few = inputs.random(3, self.size) * _PROBE_CAP
        return Probe(lambda kernel: [kernel(few, _PROBE_CAP)], timed, inputs.tolerance)
