"""One sequence's output as it grows: tokens, text, and why it ended."""

from typing import Any

from vllm_rocm.logprobs import SampleLogprobs
from vllm_rocm.outputs import CompletionOutput, SpecDecodeMetrics
from vllm_rocm.plan import TokenScore
from vllm_rocm.sampling_params import RequestOutputKind, SamplingParams
from vllm_rocm.text.detokenizer import Detokenizer
from vllm_rocm.text.stop_strings import StopScanner
from vllm_rocm.text.vocabulary import Vocabulary, logprobs_at


class Completion:
    def __init__(
        self,
        index: int,
        tokenizer: Any,
        vocabulary: Vocabulary | None,
        prompt: list[int],
        params: SamplingParams,
    ) -> None:
        self._index, self._vocabulary = index, vocabulary
        self._logprobs: SampleLogprobs | None = None if params.logprobs is None else []
        self._total = 0.0 if params.chooses or params.logprobs is not None else None
        self.token_ids: list[int] = []
        self.drafts: SpecDecodeMetrics | None = None
        self.finish_reason: str | None = None
        self._stop_reason: int | str | None = None
        self._params = params
        self._text = ""
        self._reported = (0, 0)  # characters and tokens that earlier deltas held
        self._eos = getattr(tokenizer, "eos_token_id", None)
        self._detokenizer = self._scanner = None
        if tokenizer is not None and params.detokenize:
            backend = tokenizer.backend_tokenizer
            self._detokenizer = Detokenizer(backend, prompt, params.skip_special_tokens)
        if params.stop:
            self._scanner = StopScanner(list(params.stop), params.include_stop_str_in_output)

    def extend(
        self,
        tokens: list[int],
        scores: list[TokenScore] | None,
        finish_reason: str | None,
        error: str | None,
    ) -> None:
        """A stop string may end it earlier than the engine did, or although it did not."""
        for count, token in enumerate(tokens, 1):
            self.token_ids.append(token)
            if scores and self._total is not None:
                self._total += scores[count - 1].logprob
                if self._logprobs is not None:
                    self._logprobs.append(logprobs_at(token, scores[count - 1], self._vocabulary))
            is_stop_token = finish_reason == "stop" and count == len(tokens)
            hidden = is_stop_token and not self._params.include_stop_str_in_output
            if self._detokenizer and not hidden and self._write(self._detokenizer.step(token)):
                return
        if finish_reason is None or (self._detokenizer and self._write(self._detokenizer.flush())):
            return
        if self._scanner:
            self._text += self._scanner.flush()
        self.finish_reason, self._stop_reason = finish_reason, error
        if finish_reason == "stop":
            asked = tokens[-1] in (self._params.stop_token_ids or ())
            is_eos = not asked if self._eos is None else tokens[-1] == self._eos
            self._stop_reason = None if is_eos else tokens[-1]

    def _write(self, piece: str) -> bool:
        """Returns whether a stop string ended the output."""
        stop = None
        if self._scanner:
            may_stop = len(self.token_ids) > self._params.min_tokens
            piece, stop = self._scanner.feed(piece, may_stop=may_stop)
        self._text += piece
        if stop is not None:
            self.finish_reason, self._stop_reason = "stop", stop
        return stop is not None

    def report(self) -> CompletionOutput:
        characters, tokens = self._reported
        if self._params.output_kind is RequestOutputKind.DELTA:
            self._reported = (len(self._text), len(self.token_ids))
        return CompletionOutput(
            index=self._index,
            text=self._text[characters:],
            token_ids=self.token_ids[tokens:],
            cumulative_logprob=self._total,
            logprobs=None if self._logprobs is None else self._logprobs[tokens:],
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            spec_decode_metrics=self.drafts,
        )
