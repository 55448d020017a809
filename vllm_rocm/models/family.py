"""What the engine needs from a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.kernels.states import StateBatch
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.pooling_head import PoolingHead
from vllm_rocm.layers.step_input import StepInput
from vllm_rocm.layers.tower import Tower
from vllm_rocm.layers.vocabulary import Embedding, VocabularyTable
from vllm_rocm.ops.locate_tokens import LocateTokens
from vllm_rocm.ops.sample import Sample
from vllm_rocm.pooling import Dense
from vllm_rocm.weights.checkpoint import Checkpoint


class Model(ABC):
    BASE: ClassVar[str] = "model"  # the first part of most names, which some checkpoints leave out
    EMBEDDING: ClassVar[str]
    HEAD: ClassVar[str] = "lm_head"
    SPARE: ClassVar[str] = r"(?!)"  # a pattern for the tensors that it has no use for
    DRAFT_HEAD: ClassVar[str | None] = None  # if it has one: finds how its tensors' names begin
    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    LEARNS_POSITIONS: ClassVar[bool] = False  # so it cannot run past its trained length
    ROTATES_PARTLY: ClassVar[bool] = False  # it heeds partial_rotary_factor
    WAITS_FOR_DEVICE: ClassVar[bool] = False  # in a step, which no graph can then hold
    PACKS_HEAD: ClassVar[bool] = True  # if the checkpoint does
    IS_ENCODER: ClassVar[bool] = False  # its tokens see later ones, so it can only pool
    BLOCK_SIZE: ClassVar[int] = 16  # by default

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool, cap: float | None = None) -> None:
        """`hf` is the config as transformers reads it. `cap` bounds the logits."""
        self.vocab_size: int = hf.vocab_size
        self.hidden_width: int = hf.hidden_size  # of what `forward` gives a draft head
        self._declared, self.adapters = ctx.declared, ctx.adapters
        self.locate = ctx.kernel(LocateTokens(ctx.shape.dtype))
        width = getattr(hf, "word_embed_proj_dim", hf.hidden_size)
        self.pooling_head = PoolingHead(ctx, ctx.pooling) if ctx.pooling else None
        if self.pooling_head:  # in the place of the head and the sampler
            self.embedding, self.tower = Embedding(ctx, self.EMBEDDING, hf.vocab_size, width), None
            return
        self.sample = ctx.kernel(Sample(ctx.shape.dtype, self.vocab_size))
        table = partial(VocabularyTable, ctx, vocab_size=hf.vocab_size, hidden_size=width, cap=cap)
        self.embedding = embedding = table(self.EMBEDDING)
        self.head = embedding if tied else table(self.HEAD, may_pack=self.PACKS_HEAD)
        self.tower = Tower(ctx, ctx.vision) if ctx.vision else None

    @staticmethod  # noqa: B027
    def respell(values: dict[str, Any]) -> None:
        """Change those values of config.json that transformers would misread."""

    @staticmethod  # noqa: B027
    def check(hf: Any) -> None:
        """Refuse what only this family's configs can get wrong."""

    @staticmethod  # noqa: B027
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        """Cut fused tensors into the projections that layers ask for."""

    @staticmethod
    def unused_positions(hf: Any) -> int:
        """Of those that `max_position_embeddings` counts."""
        return 0

    @classmethod
    def classifier(cls, hf: Any, width: int) -> tuple[Dense, ...]:
        """The head of its `...ForSequenceClassification`."""
        return (Dense("score", width, hf.num_labels, bias=False),)

    @abstractmethod
    def forward(self, step: StepInput) -> Tensor:
        """The final hidden state of each token that the step wants."""

    def draft(self, step: StepInput, hidden: Tensor) -> Tensor:
        """With a draft head: from hidden states and each one's next token, to the states after."""
        raise NotImplementedError

    def keep_drafts(self, states: StateBatch, accepted: Tensor) -> None:
        """A step leaves the states of drafting sequences as they were, until this."""
        assert self._declared.keep_drafts is not None
        self._declared.keep_drafts(accepted, states)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)


def check_fixed(config: Any, fixed: Mapping[str, Any]) -> None:
    """Each key must be absent, or have that value. `config` is transformers', or a dict."""
    get = config.get if isinstance(config, Mapping) else partial(getattr, config)
    for name, value in fixed.items():
        checks.one_of(name, get(name, value), (value,))
