"""What callers get back."""

from dataclasses import dataclass
from typing import Any

from vllm_rocm.logprobs import PromptLogprobs, SampleLogprobs


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: SampleLogprobs | None = None
    finish_reason: str | None = None  # stop, length or error
    stop_reason: int | str | None = None  # the stop token or string, or the error's message
    spec_decode_metrics: Any = None

    def finished(self) -> bool:
        return self.finish_reason is not None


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
