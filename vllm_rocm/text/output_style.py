"""How tokens and scores become outputs, for all the sequences that share their settings."""

from typing import Any

from vllm_rocm.plan import TokenScore
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text.stop_strings import StopStrings
from vllm_rocm.text.vocabulary import Vocabulary, logprobs_at


class OutputStyle:
    def __init__(
        self,
        params: SamplingParams,
        tokenizer: Any,
        vocabulary: Vocabulary | None,
        markers: tuple[str, ...] = (),
        *,
        raw_scores: bool = False,
    ) -> None:
        """`markers` are shown even if they are special tokens."""
        self.params, self.tokenizer, self._raw_scores = params, tokenizer, raw_scores
        self._vocabulary = vocabulary if params.detokenize else None
        self.stops = StopStrings(list(params.stop)) if params.stop else None
        self.skipped: set[int] = set()
        if vocabulary and params.skip_special_tokens:
            shown = vocabulary.special_among(markers).values()
            self.skipped = vocabulary.special - set(shown) if shown else vocabulary.special

    def place(self, token: int, score: TokenScore) -> Any:
        """Raw scores are for another process: they take a tenth of the time to make and send."""
        return score if self._raw_scores else logprobs_at(token, score, self._vocabulary)
