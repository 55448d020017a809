"""How tokens and scores become outputs, for all the sequences that share their settings."""

from typing import Any

from vllm_rocm.plan import TokenScore
from vllm_rocm.sampling_params import RequestOutputKind, SamplingParams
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
        packs_scores: bool = False,
    ) -> None:
        """`markers` are shown even if they are special tokens."""
        self.params, self.tokenizer, self._packs_scores = params, tokenizer, packs_scores
        self.is_delta = params.output_kind is RequestOutputKind.DELTA
        # Which samples are best is known only at the end.
        self.is_final_only = params.output_kind is RequestOutputKind.FINAL_ONLY or params.chooses
        self._vocabulary = vocabulary if params.detokenize else None
        self.stops = StopStrings(list(params.stop)) if params.stop else None
        self.skipped: set[int] = set()
        if vocabulary and params.skip_special_tokens:
            shown = vocabulary.special_among(markers).values()
            self.skipped = vocabulary.special - set(shown) if shown else vocabulary.special

    def logprobs_at(self, token: int, score: TokenScore) -> Any:
        """Packed scores are for another process. Sending objects would hold up both for seconds."""
        return score.packed() if self._packs_scores else logprobs_at(token, score, self._vocabulary)
