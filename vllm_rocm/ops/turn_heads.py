"""Turns the trailing dimensions of heads in place, perhaps after an RMS norm with no weight."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vllm_rocm.kernels.arguments import Angles
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.rms_norm import normalize
from vllm_rocm.ops.rope_and_cache import rotated


@dataclass(frozen=True)
class TurnHeads(Operation):
    heads: int
    size: int
    rope_size: int

    NAME = "turn_heads"
    TRITON_FLAG = "triton_rope"
    CHANGES = (0,)

    @staticmethod
    def reference(x: Tensor, angles: Angles, eps: float | None, sign: int) -> None:
        """x is [tokens, heads, size]. A sign of -1 turns it back."""
        wide = x.float() if eps is None else normalize(x.float(), 1.0, eps)
        x.copy_(turned_at_the_end(wide, Angles(angles.cos, angles.sin * sign)))

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.entries import turn_heads

        return turn_heads

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        def arguments(tokens: int) -> tuple[Tensor, Angles]:
            heads = inputs.random(tokens, self.heads + 1, self.size)[:, :-1]
            return heads, random_angles(inputs, tokens, self.rope_size)

        def output(kernel: Kernel, eps: float | None, sign: int) -> Tensor:
            kernel(*(given := arguments(3)), eps, sign)
            return given[0]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            return [partial(kernel, *(given := arguments(512)), 1e-6, 1)], 2 * given[0].nbytes

        ways = (1e-6, 1), (None, 1), (None, -1)
        return Probe(lambda k: [output(k, *way) for way in ways], timed, inputs.tolerance)


def turned_at_the_end(x: Tensor, angles: Angles) -> Tensor:
    still, turning = x.tensor_split([-2 * angles.cos.shape[1]], dim=-1)
    return torch.cat([still, rotated(turning, angles, interleaved=True)], -1)


def random_angles(inputs: Inputs, tokens: int, rope_size: int) -> Angles:
    turns = inputs.random(tokens, rope_size // 2, seed=2).float() * 3
    return Angles(turns.cos(), turns.sin())
