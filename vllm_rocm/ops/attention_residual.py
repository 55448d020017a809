"""Attention residuals: a branch reads a mixture of what each earlier block of layers has added."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vllm_rocm.config import DTYPE_BYTES
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.rms_norm import normalize


@dataclass(frozen=True)
class AttentionResidual(Operation):
    size: int
    most_sums: int

    NAME = "attention_residual"
    TRITON_FLAG = "triton_norm"
    CHANGES = (1,)

    @staticmethod
    def reference(
        x: Tensor, sums: Tensor, weight: Tensor, query: Tensor, eps: float, begins: bool
    ) -> Tensor:
        """`sums` is [tokens, blocks, size]. x is added to the last of them, or `begins` it.

        Their shares are the softmax of their products with `query`, after a norm with `weight`.
        """
        sums[:, -1] = x if begins else sums[:, -1] + x
        scores = normalize(sums.float(), weight.float(), eps) @ query.float()
        return (scores.softmax(dim=1)[:, None] @ sums.float())[:, 0].to(x.dtype)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.attention_residual import attention_residual

        return attention_residual

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        size, most = self.size, self.most_sums
        weights = inputs.random(size), inputs.random(size, seed=1) * size**-0.5, 1e-5

        def outputs(kernel: Kernel) -> list[Tensor]:
            x, sums = inputs.random(3, size, seed=2), inputs.random(3, most, size, seed=3)
            sums[:, 0] = torch.nan
            calls = (1, True), (most, False), (most, True)
            return [*(kernel(x, sums[:, :n], *weights, begins) for n, begins in calls), sums]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            x, sums = inputs.random(1024, size), inputs.random(1024, most, size)
            return [partial(kernel, x, sums, *weights, True)], 2 * x.nbytes + sums.nbytes

        return Probe(outputs, timed, inputs.tolerance)

    def scratch_bytes(self, tokens: int) -> int:
        return tokens * self.most_sums * self.size * DTYPE_BYTES[self.dtype]
