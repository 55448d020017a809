"""RMS norms of a token's whole query and whole key, whose heads may lie on several ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vllm_rocm.kernels.arguments import HeadNorm
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site


@dataclass(frozen=True)
class JointNorm(Operation):
    query_size: int  # of one rank, like the next
    key_size: int
    ranks: int

    NAME = "joint_norm"
    TRITON_FLAG = "triton_norm"
    CHANGES = (0,)

    @staticmethod
    def reference(
        qkv: Tensor, norm: HeadNorm, ranks: int, all_reduce: Callable[[Tensor], Tensor]
    ) -> None:
        """The weights are this rank's. A mean of ranks' means is right even if they share keys."""
        weights = norm.query_weight, norm.key_weight
        parts = qkv.split([*map(len, weights), len(norm.key_weight)], dim=1)[:2]
        means = torch.stack([part.float().square().mean(dim=1) for part in parts], dim=1)
        factors = (all_reduce(means / ranks) + norm.eps).rsqrt().split(1, dim=1)
        for part, factor, weight in zip(parts, factors, weights, strict=True):
            part.copy_(part * factor * weight)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.norm import joint_norm

        return joint_norm

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        norm = HeadNorm(inputs.random(self.query_size), inputs.random(self.key_size, seed=1), 1e-5)
        others = norm, self.ranks, lambda means: means.add_((self.ranks - 1) / 2)
        size = self.query_size + 2 * self.key_size

        def outputs(kernel: Kernel) -> list[Tensor]:
            kernel(qkv := inputs.random(3, size, seed=2), *others)
            return [qkv]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            many = inputs.random(8192, size)
            return [partial(kernel, many, *others)], 2 * many.nbytes

        return Probe(outputs, timed, inputs.tolerance)
