"""One sequence's output as it grows: tokens, text, and why it ended."""

from vllm_rocm.logprobs import SampleLogprobs
from vllm_rocm.outputs import CompletionOutput, SpecDecodeMetrics
from vllm_rocm.plan import TokenScore
from vllm_rocm.text.detokenizer import Detokenizer
from vllm_rocm.text.output_style import OutputStyle
from vllm_rocm.text.stop_strings import StopScanner

# Text that is shown only at the end is made in runs, which cost less than single tokens. They are
# short, since the device has nothing to do during a call's last ones.
_RUN_TOKENS = 16


class Completion:
    def __init__(self, index: int, prompt: list[int], style: OutputStyle) -> None:
        self._index, self._style, params = index, style, style.params
        self._logprobs: SampleLogprobs | None = None if params.logprobs is None else []
        self._cumulative_logprob = 0.0 if params.chooses or params.logprobs is not None else None
        self.token_ids: list[int] = []
        self.first_token_ts = self.last_token_ts = 0.0
        self.drafts: SpecDecodeMetrics | None = None
        self.finish_reason: str | None = None
        self._stop_reason: int | str | None = None
        self._params = params
        self._pieces: list[str] = []  # of text, joined only when it is shown
        self._reported_tokens = 0  # tokens that earlier deltas held
        self._num_read = 0  # tokens that the detokenizer has had, if there are no stop strings
        self._run = _RUN_TOKENS if style.is_final_only else 1
        self._detokenizer = self._scanner = None
        if style.tokenizer is not None and params.detokenize:
            self._detokenizer = Detokenizer(
                style.tokenizer.backend_tokenizer, prompt, style.skipped
            )
        if style.stops:
            self._scanner = StopScanner(style.stops, params.include_stop_str_in_output)

    def extend(
        self,
        tokens: list[int],
        scores: list[TokenScore] | None,
        finish_reason: str | None,
        error: str | None,
    ) -> None:
        """A stop string may end it earlier than the engine did, or although it did not."""
        hides_last = finish_reason == "stop" and not self._params.include_stop_str_in_output
        shown, detokenizer = tokens[:-1] if hides_last else tokens, self._detokenizer
        if detokenizer is None:
            pass
        elif self._scanner is not None:
            tokens = tokens[: self._scan(shown, len(tokens), is_last=finish_reason is not None)]
        elif finish_reason is not None and not self._num_read:
            self._pieces.append(detokenizer.whole(self.token_ids + shown))
        elif finish_reason or len(self.token_ids) + len(shown) >= self._num_read + self._run:
            self._pieces += map(
                detokenizer.step, unread := self.token_ids[self._num_read :] + shown
            )
            self._num_read += len(unread)
            if finish_reason is not None:
                self._pieces.append(detokenizer.flush())
        self.token_ids += tokens
        if scores and self._cumulative_logprob is not None:
            for token, score in zip(tokens, scores, strict=False):
                self._cumulative_logprob += score.logprob
                if self._logprobs is not None:
                    self._logprobs.append(self._style.logprobs_at(token, score))
        if finish_reason is not None and self.finish_reason is None:
            self.finish_reason, self._stop_reason = finish_reason, error
            if finish_reason == "stop":
                self._stop_reason = None if self._is_eos(tokens[-1]) else tokens[-1]

    def _scan(self, shown: list[int], total: int, *, is_last: bool) -> int:
        """Detokenize up to a stop string. Returns how many of the `total` new tokens stay."""
        assert self._detokenizer is not None
        assert self._scanner is not None
        for count, token in enumerate(shown, 1):
            if self._write_until_stop(self._detokenizer.step(token), count):
                return count
        if is_last and not self._write_until_stop(self._detokenizer.flush(), total):
            self._pieces.append(self._scanner.flush())
        return total

    def _write_until_stop(self, piece: str, new_tokens: int) -> bool:
        """Write the piece. Returns whether a stop string ended the output."""
        assert self._scanner is not None
        may_stop = len(self.token_ids) + new_tokens > self._params.min_tokens
        piece, stop = self._scanner.feed(piece, may_stop=may_stop)
        self._pieces.append(piece)
        if stop is not None:
            self.finish_reason, self._stop_reason = "stop", stop
        return stop is not None

    def _is_eos(self, token: int) -> bool:
        if (eos := getattr(self._style.tokenizer, "eos_token_id", None)) is None:
            return token not in (self._params.stop_token_ids or ())
        return bool(token == eos)

    def report(self) -> CompletionOutput:
        text, first = "".join(self._pieces), self._reported_tokens
        if self._style.is_delta:
            self._pieces, self._reported_tokens = [], len(self.token_ids)
        else:
            self._pieces = [text]
        return CompletionOutput(
            index=self._index,
            text=text,
            token_ids=self.token_ids[first:],
            cumulative_logprob=self._cumulative_logprob,
            logprobs=None if self._logprobs is None else self._logprobs[first:],
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            spec_decode_metrics=self.drafts,
        )
