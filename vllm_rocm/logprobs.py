"""The log-probabilities that callers get."""

from dataclasses import dataclass


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # 1 is the likeliest
    decoded_token: str | None = None


# For each position, by token id: the token that is there, and then the likeliest.
SampleLogprobs = list[dict[int, Logprob]]
PromptLogprobs = list[dict[int, Logprob] | None]
