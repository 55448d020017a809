"""How a model that does not generate makes one vector of a prompt."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_rocm import checks
from vllm_rocm.pooling_params import PoolingParams
from vllm_rocm.sampling_params import RequestOutputKind, SamplingParams

Vector = NDArray[np.float32]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
CANNOT_GENERATE = (
    "This is a pooling model, which cannot generate text. It can embed, classify or score. "
    'A decoder that has a head generates with runner="generate".'
)
CANNOT_POOL = (
    'This model generates text. To embed, classify or score, start it with runner="pooling".'
)


class Dense(NamedTuple):
    """A layer after the pooling."""

    name: str
    inputs: int
    outputs: int
    activation: str = "identity"
    bias: bool = True
    file: str | None = None  # of its weights, if they are not among the model's


class VectorParams(SamplingParams):
    """A pooled prompt passes through the engine as one that generates a single token."""

    def __init__(self, activation: str, dimensions: int | None, *, skips_cache: bool) -> None:
        final = RequestOutputKind.FINAL_ONLY
        super().__init__(max_tokens=1, temperature=0, detokenize=False, output_kind=final)
        self.skip_reading_prefix_cache = skips_cache
        self._activation, self._dimensions = activation, dimensions

    def finished(self, vector: Vector) -> Vector:
        """On the host, since requests differ in this. The result is no view of its step's."""
        x = vector[: self._dimensions]
        match self._activation:
            case "normalize":
                return normalized(x)
            case "sigmoid":
                x = np.exp(-np.logaddexp(0, -x))
            case "softmax":
                x = np.exp(x - np.logaddexp.reduce(x))
            case "tanh":
                x = np.tanh(x)
        return x.copy()


def normalized(x: Vector) -> Vector:
    return x / np.float32(max(float(x @ x) ** 0.5, 1e-12))


def cosines(vectors: list[Vector], queries: int) -> list[float]:
    """Of each later vector with the one query, or with its own. NaN if either has failed."""
    units = list(map(normalized, vectors))
    pairs = zip(itertools.cycle(units[:queries]), units[queries:])
    return [float(a @ b) if len(a) and len(b) else math.nan for a, b in pairs]


@dataclass(frozen=True)
class Pooling:
    task: str  # embed or classify
    modes: tuple[str, ...]  # their vectors are joined
    dense: tuple[Dense, ...]
    width: int  # of the result
    activation: str
    use_activation: bool  # by default, like the next
    dimensions: int | None
    may_shorten: bool
    allowed_dimensions: tuple[int, ...]  # empty: any
    labels: tuple[str, ...]
    is_encoder: bool
    token_types: int
    text_prefix: str
    lowers_case: bool
    ends_with_eos: bool  # a text does, even if tokenizer.json adds no token there
    trailing_pad: int | None  # a classifier reads the last token that is not this one

    @property
    def needs_whole_prompts(self) -> bool:
        """In one step, and so with no chunks and no prefix cache."""
        return self.is_encoder or self.modes != ("lasttoken",)

    @property
    def scoring_task(self) -> str:
        if self.task == "classify" and self.width != 1:
            raise ValueError(f"A score needs a model with one label, but this has {self.width}")
        return self.task

    def checked(self, given: PoolingParams | None, task: str) -> VectorParams:
        if not isinstance(given, PoolingParams | None):
            raise checks.invalid("pooling_params", "a PoolingParams", given)
        params = replace(given) if given else PoolingParams()  # a field may have been set since
        if task != self.task:
            hint = ' With convert="embed" it embeds.' if task == "embed" else ""
            raise ValueError(f"This model's task is {self.task}, and not {task}.{hint}")
        checks.one_of("The task of pooling_params", params.task or task, (task,))
        if (size := params.dimensions) is not None and (size, task) != (self.width, "embed"):
            self._check_dimensions(size)
        activates = self.use_activation if params.use_activation is None else params.use_activation
        return VectorParams(
            self.activation if activates else "identity",
            size or self.dimensions,
            skips_cache=bool(params.skip_reading_prefix_cache),
        )

    def _check_dimensions(self, size: int) -> None:
        if self.task != "embed":
            raise ValueError("dimensions is for embeddings alone")
        if not self.may_shorten:
            raise ValueError(
                f"dimensions is {size}, but the config does not say that this model's "
                f"{self.width} can be shortened. If it was trained for that (Matryoshka), set "
                'hf_overrides={"is_matryoshka": true}.'
            )
        checks.integer("dimensions", size, 1, self.width)
        checks.one_of("dimensions", size, self.allowed_dimensions or (size,))
