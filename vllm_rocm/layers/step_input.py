"""What a model's forward pass is given."""

from dataclasses import dataclass

from torch import Tensor

from vllm_rocm.kernels.arguments import PagedBatch


@dataclass(slots=True)
class StepInput:
    # One entry for each token.
    token_ids: Tensor
    positions: Tensor
    prompt_lens: Tensor
    places: Tensor  # where its KV goes: block * block size + offset

    batch: PagedBatch
    caches: tuple[Tensor, ...]  # by the index that each layer got when it declared its need
    wanted: Tensor | None = None  # the tokens whose final states are of use; None: all


def only(wanted: Tensor | None, x: Tensor) -> Tensor:
    return x if wanted is None else x[wanted]
