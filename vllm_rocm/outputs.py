"""What callers get back."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from vllm_rocm.logprobs import PromptLogprobs, SampleLogprobs

Pooled = TypeVar("Pooled")


@dataclass(frozen=True)
class SpecDecodeMetrics:
    """Under vLLM's names. Entry i of the histogram counts the steps that accepted i drafts."""

    acceptance_histogram: tuple[int, ...]

    @staticmethod
    def none_yet(num_spec_tokens: int) -> "SpecDecodeMetrics":
        return SpecDecodeMetrics((0,) * (num_spec_tokens + 1))

    def with_step(self, accepted: int) -> "SpecDecodeMetrics":
        counts = enumerate(self.acceptance_histogram)
        return SpecDecodeMetrics(tuple(count + (at == accepted) for at, count in counts))

    @property
    def num_spec_tokens(self) -> int:
        return len(self.acceptance_histogram) - 1

    @property
    def num_spec_steps(self) -> int:
        return sum(self.acceptance_histogram)

    @property
    def num_draft_tokens(self) -> int:
        return self.num_spec_steps * self.num_spec_tokens

    @property
    def num_accepted_per_position(self) -> list[int]:
        return [sum(self.acceptance_histogram[at + 1 :]) for at in range(self.num_spec_tokens)]

    @property
    def num_accepted_draft_tokens(self) -> int:
        return sum(self.num_accepted_per_position)

    @property
    def mean_acceptance_length(self) -> float:
        """With the token that every step gives."""
        return 1 + self.num_accepted_draft_tokens / max(1, self.num_spec_steps)

    @property
    def draft_acceptance_rate(self) -> float:
        return self.num_accepted_draft_tokens / max(1, self.num_draft_tokens)

    @property
    def acceptance_rate_per_position(self) -> list[float]:
        return [count / max(1, self.num_spec_steps) for count in self.num_accepted_per_position]

    def to_dict(self) -> dict[str, Any]:
        derived = [name for name, each in vars(type(self)).items() if isinstance(each, property)]
        return {name: getattr(self, name) for name in ("acceptance_histogram", *derived)}


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: SampleLogprobs | None = None
    finish_reason: str | None = None  # stop, length, error or abort
    stop_reason: int | str | None = None  # the stop token or string, or the error's message
    spec_decode_metrics: SpecDecodeMetrics | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class VectorOutput(CompletionOutput):
    """How a pooled prompt's result travels within the engine."""

    vector: Any = None  # of float32, and empty if the request failed


@dataclass
class RequestMetrics:
    """`arrival_time` is from time.time(), and the `_ts` fields from time.monotonic()."""

    arrival_time: float = 0.0
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0
    num_generation_tokens: int = 0
    num_preemptions: int = 0


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    num_cached_tokens: int = 0
    kv_transfer_params: dict[str, Any] | None = None


@dataclass
class BeamSearchSequence:
    """`tokens` and `text` begin with the prompt. `logprobs` has the generated tokens alone."""

    tokens: list[int]
    logprobs: SampleLogprobs
    cum_logprob: float
    text: str | None
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first


def vector_of(output: RequestOutput) -> Any:
    only = output.outputs[0]
    assert isinstance(only, VectorOutput)
    return only.vector


@dataclass
class PoolingOutput:
    data: Any  # a tensor


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class RequestError:
    code: str
    message: str
    retryable: bool = False


@dataclass
class PoolingRequestOutput(Generic[Pooled]):
    request_id: str
    outputs: Pooled
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool
    error: RequestError | None = None  # then the outputs are empty, or NaN


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass
