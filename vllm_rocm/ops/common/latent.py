"""What the operations of latent attention share."""

import math
from dataclasses import dataclass

from torch import Tensor

from vllm_rocm.kernels.decode_split import parts_to_fill
from vllm_rocm.kernels.latents import LatentShape, head_groups
from vllm_rocm.kernels.tiles import padded
from vllm_rocm.ops.common.attention import Attention
from vllm_rocm.ops.common.probe import Inputs
from vllm_rocm.ops.common.setup import Setup

_MOST_RANK, _MOST_HEAD_SIZE = 512, 256


@dataclass(frozen=True, kw_only=True)
class LatentOperation(Attention):
    shape: LatentShape

    def suits_triton(self, setup: Setup) -> bool:
        shape = self.shape
        widest = max(shape.nope_size + shape.rope_size, padded(shape.value_size))
        fits = shape.rank <= _MOST_RANK and widest <= _MOST_HEAD_SIZE
        return fits and setup.runs_triton(self.dtype)

    def target_parts(self, inputs: Inputs) -> int:
        return parts_to_fill(inputs.spec, head_groups(self.heads))

    @property
    def scale(self) -> float:
        """For probes, whose queries and cache are all of one size."""
        return float((self.shape.rank + self.shape.rope_size) ** -0.5)


def attend_latents(
    query: Tensor,
    turned: Tensor,
    latents: Tensor,
    keys: Tensor,
    scale: float,
    visible: Tensor | None = None,
) -> Tensor:
    """[tokens, heads, rank] in float32. `visible` is [tokens, keys]."""
    scores = (query.float() @ latents.T + turned.float() @ keys.T) * scale
    if visible is not None:
        scores.masked_fill_(~visible[:, None], -math.inf)
    return scores.softmax(-1) @ latents
