"""The layer of the generation of GPT-2 and BERT: layer norms, and no rotation."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor

from vllm_rocm.layers.attention import SelfAttention
from vllm_rocm.layers.mlp import PlainMLP
from vllm_rocm.layers.norm import LayerNorm
from vllm_rocm.layers.step_input import StepInput


@dataclass(frozen=True)
class ClassicBlock:
    first_norm: LayerNorm
    attention: SelfAttention
    second_norm: LayerNorm
    mlp: PlainMLP
    # Whether a norm serves only the branch, the residual stream before it, or the stream after it.
    norms: Literal["branch", "before", "after"] = "branch"

    def __post_init__(self) -> None:
        if self.norms != "after":
            self.attention.input_norm = self.first_norm

    def __call__(self, x: Tensor, step: StepInput) -> Tensor:
        attend = partial(self.attention, angles=None, step=step)
        for norm, branch in ((self.first_norm, attend), (self.second_norm, self.mlp)):
            if self.norms == "before":
                x = norm(x)
            x = branch(norm(x) if self.norms == "branch" else x).add_(x)
            if self.norms == "after":
                x = norm(x)
        return x
