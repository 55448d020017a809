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


class StepImages(NamedTuple):
    tokens: Tensor  # those of the step whose embeddings the features replace
    features: Tensor  # [tokens, width]. Any columns past an embedding's are for later layers.
    covered: Tensor  # those tokens, and any others within their images


@dataclass(slots=True)
class StepInput:
    # One entry for each token.
    token_ids: Tensor
    positions: Tensor
    rotary_lens: Tensor  # of its prompt, or more if LongRoPE has since switched

    layers: list[LayerStep]  # by the index that each got when it declared its cache
    wanted: Tensor | None = None  # each row's last token, if only their final states are of use
    states: StateBatch | None = None  # if any layer is recurrent
    chosen: Tensor | None = None  # by the latest indexer, as `LatentDecode` takes it
    images: StepImages | None = None
    # [tokens, 1 or frequencies], in a model whose images take fewer positions than tokens.
    rotary_positions: Tensor | None = None
    adapters: Tensor | None = None  # the place of each token's, if any token has one

    def with_images(self, embedded: Tensor) -> Tensor:
        if (images := self.images) is None:
            return embedded
        return embedded.index_copy_(0, images.tokens, images.features[:, : embedded.shape[1]])


def only(wanted: Tensor | None, x: Tensor) -> Tensor:
    return x if wanted is None else x[wanted]
