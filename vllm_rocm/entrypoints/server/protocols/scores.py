"""Log-probabilities, in the words of each route."""

from typing import Any

from vllm_rocm.engine.output_stream import unpacked
from vllm_rocm.entrypoints.server.protocols.long_lists import LongList
from vllm_rocm.entrypoints.server.protocols.wire import Json
from vllm_rocm.plan import TokenScore
from vllm_rocm.text.vocabulary import Vocabulary, logprobs_at


class ScoreWording:
    """Each method takes tokens and their packed scores. A prompt's first token has None."""

    def __init__(self, vocabulary: Vocabulary | None, as_ids: bool) -> None:
        self._vocabulary = vocabulary
        self._spell = (
            "token_id:{}".format if as_ids or not vocabulary else vocabulary.unique_text_of
        )

    def for_completions(self, tokens: list[int], scores: Any) -> dict[str, LongList]:
        def spelt(token: int, score: TokenScore) -> dict[str, float]:
            return {self._spell(t): finite(each) for t, each in _by_token(token, score).items()}

        pairs = zip(tokens, unpacked(scores), strict=True)
        return {
            "tokens": LongList.of(map(self._spell, tokens)),
            "token_logprobs": LongList.of(
                score and finite(score.logprob) for score in unpacked(scores)
            ),
            "top_logprobs": LongList.of(score and spelt(token, score) for token, score in pairs),
        }

    def for_chat(self, tokens: list[int], scores: Any, count: int) -> LongList:
        vocabulary = self._vocabulary
        assert vocabulary is not None

        def entry(token: int, logprob: float) -> Json:
            data = list(vocabulary.bytes_of(token))
            return {"token": self._spell(token), "logprob": finite(logprob), "bytes": data}

        def likeliest(token: int, score: TokenScore) -> list[Json]:
            ranked = sorted(_by_token(token, score).items(), key=lambda item: -item[1])
            return [entry(*item) for item in ranked[:count]]

        return LongList.of(
            entry(token, score.logprob) | {"top_logprobs": likeliest(token, score)}
            for token, score in zip(tokens, unpacked(scores), strict=True)
        )

    def of_a_prompt(self, tokens: list[int], scores: Any) -> LongList:
        """vLLM's own field, `prompt_logprobs`."""

        def plain(token: int, score: TokenScore) -> dict[int, Json]:
            place = logprobs_at(token, score, self._vocabulary).items()
            return {
                each: {
                    "logprob": finite(p.logprob),
                    "rank": p.rank,
                    "decoded_token": p.decoded_token,
                }
                for each, p in place
            }

        pairs = zip(tokens, unpacked(scores), strict=True)
        return LongList.of(score and plain(token, score) for token, score in pairs)


def _by_token(token: int, score: TokenScore) -> dict[int, float]:
    return {token: score.logprob} | dict(zip(score.top_tokens, score.top_logprobs, strict=True))


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if logprob > -9999.0 else -9999.0
