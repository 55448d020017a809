"""A request's outputs as they grow, and what of them its caller is shown."""

from typing import Any

import numpy as np

from vllm_rocm.core.sequence import Update
from vllm_rocm.logprobs import PromptLogprobs
from vllm_rocm.outputs import (
    CompletionOutput,
    RequestMetrics,
    RequestOutput,
    SpecDecodeMetrics,
    VectorOutput,
)
from vllm_rocm.pooling import VectorParams
from vllm_rocm.text.completion import Completion
from vllm_rocm.text.output_style import OutputStyle

_NO_VECTOR = np.empty(0, np.float32)


class OpenRequest:
    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        prompt_token_ids: list[int],
        style: OutputStyle,
        metrics: RequestMetrics,
        no_drafts: SpecDecodeMetrics | None = None,
    ) -> None:
        self.request_id, self.prompt_token_ids, self.metrics = request_id, prompt_token_ids, metrics
        self.finish_reason: str | None = None
        self._prompt, self._style, self._params = prompt, style, style.params
        self.completions: dict[int, Completion] = {}
        self._with_news: set[int] = set()
        self.unfinished = self._params.best_of or self._params.n
        self._prompt_logprobs: PromptLogprobs | None = None
        self._reported, self._no_drafts = False, no_drafts
        self.kv_transfer_params: dict[str, Any] | None = None
        self._num_cached_tokens, self._vector = 0, _NO_VECTOR

    def take(self, update: Update) -> tuple[int, bool]:
        """Returns how many tokens it kept, and whether that output has now ended."""
        group = update.group
        if (completion := self.completions.get(update.index)) is None:
            completion = self.completions[update.index] = Completion(
                update.index, self.prompt_token_ids, self._style
            )
            completion.drafts = self._no_drafts
            self._num_cached_tokens = group.num_cached_tokens
            self.metrics.scheduled_ts = group.scheduled_ts or 0.0
        elif completion.finish_reason is not None:
            return 0, False  # a stop string ended it, and the engine had gone on
        if self._prompt_logprobs is None and group.prompt_scores is not None and update.tokens:
            scored = zip(self.prompt_token_ids[1:], group.prompt_scores, strict=True)
            self._prompt_logprobs = [None, *(self._style.logprobs_at(*s) for s in scored)]
        if update.vector is not None and isinstance(self._params, VectorParams):
            self._vector = self._params.finished(update.vector)
        self.metrics.num_preemptions = group.num_preemptions
        before = len(completion.token_ids)
        completion.extend(update.tokens, update.scores, update.finish_reason, update.error)
        if self._style.is_delta:
            self._with_news.add(update.index)
        kept = len(completion.token_ids) - before
        if update.drafted and completion.drafts is not None:
            completion.drafts = completion.drafts.with_step(min(update.accepted, kept))
        if ended := completion.finish_reason is not None:
            self.unfinished -= 1
            # A search may find fewer paths than its width, and it fails as a whole.
            search_is_over = group.search and (
                update.error or update.index + 1 == len(group.search.finished)
            )
            if search_is_over or not self.unfinished:
                self.finish_reason = completion.finish_reason
        return kept, ended

    @property
    def has_report(self) -> bool:
        return self.finish_reason is not None or not self._style.is_final_only

    def report(self) -> RequestOutput:
        params, is_delta = self._params, self._style.is_delta
        shown = sorted(self._with_news if is_delta else self.completions)
        outputs = [self.completions[index].report() for index in shown]
        if isinstance(params, VectorParams):
            outputs = [VectorOutput(**vars(outputs[0]), vector=self._vector)]
        is_first, self._reported, self._with_news = not self._reported, True, set()
        return RequestOutput(
            request_id=self.request_id,
            prompt=self._prompt,
            prompt_token_ids=self.prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs if is_first or not is_delta else None,
            outputs=self._best(outputs) if params.chooses else outputs,
            finished=self.finish_reason is not None,
            metrics=self.metrics,
            num_cached_tokens=self._num_cached_tokens,
            kv_transfer_params=self.kv_transfer_params,
        )

    def _best(self, outputs: list[CompletionOutput]) -> list[CompletionOutput]:
        if not self._params.use_beam_search:  # whose results come ranked
            outputs.sort(key=lambda o: (o.finish_reason == "error", -(o.cumulative_logprob or 0.0)))
        for index, output in enumerate(outputs):
            output.index = index
        return outputs[: self._params.n]
