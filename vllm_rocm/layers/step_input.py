"""What a model's forward pass is given."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vllm_rocm.kernels.arguments import PagedBatch
from vllm_rocm.kernels.states import StateBatch


class LayerStep(NamedTuple):
    cache: Tensor
    batch: PagedBatch
    places: Tensor  # where each token's KV goes: block * block size + offset


@dataclass(slots=True)
class StepInput:
    # One entry for each token.
    token_ids: Tensor
    positions: Tensor
    rotary_lens: Tensor  # of its prompt, or more if LongRoPE has since switched

    layers: list[LayerStep]  # by the index that each got when it declared its cache
    wanted: Tensor | None = None  # the tokens whose final states are of use; None: all
    states: StateBatch | None = None  # if any layer is recurrent
    chosen: Tensor | None = None  # by the latest indexer, as `LatentDecode` takes it


def only(wanted: Tensor | None, x: Tensor) -> Tensor:
    return x if wanted is None else x[wanted]
