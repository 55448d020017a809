"""Counts what the engine does, for `get_metrics` and the periodic log line."""

import time
from collections.abc import Iterator

from vllm_rocm.core.scheduler import Scheduler
from vllm_rocm.engine.histograms import Histograms
from vllm_rocm.logger import logger
from vllm_rocm.metrics import Counter, Gauge, Metric
from vllm_rocm.outputs import SpecDecodeMetrics
from vllm_rocm.text.completion import Completion
from vllm_rocm.text.open_request import OpenRequest

_LOG_SECONDS = 10.0


class Stats:
    """As in vLLM, each of a request's `n` outputs counts as a request."""

    def __init__(self, scheduler: Scheduler, model_name: str, max_model_len: int) -> None:
        self._scheduler, self.labels = scheduler, {"model_name": model_name}
        self.prompt_tokens = self.generation_tokens = self._stepped_tokens = 0
        self._finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._histograms = Histograms(max_model_len)
        self._logged = (time.monotonic(), 0, 0)
        self.empty_draft_metrics = None
        if speculation := scheduler.config.speculation:
            self.empty_draft_metrics = SpecDecodeMetrics.none_yet(
                speculation.num_speculative_tokens
            )
        self._drafts = self.empty_draft_metrics

    def record_drafts(self, accepted: int) -> None:
        assert self._drafts is not None
        self._drafts = self._drafts.with_step(accepted)

    def record_tokens(self, state: OpenRequest, output: Completion, count: int, now: float) -> None:
        request = state.metrics
        if output.first_token_ts:
            self._histograms.between_tokens.add(now - output.last_token_ts)
        else:
            output.first_token_ts, latency = now, time.time() - request.arrival_time
            self._histograms.first_token.add(latency)
            self.prompt_tokens += len(state.prompt_token_ids)
            if not request.first_token_ts:
                request.first_token_ts, request.first_token_latency = now, latency
        output.last_token_ts = request.last_token_ts = now
        request.num_generation_tokens += count
        self.generation_tokens += count

    def record_finish(self, state: OpenRequest, output: Completion) -> None:
        assert output.finish_reason is not None
        self._finished[output.finish_reason] += 1
        request, histograms = state.metrics, self._histograms
        if output.first_token_ts:  # else it failed before it had any times
            length, decode = len(output.token_ids), output.last_token_ts - output.first_token_ts
            histograms.end_to_end.add(time.time() - request.arrival_time)
            histograms.queue.add(request.scheduled_ts - request.queued_ts)
            histograms.prefill.add(output.first_token_ts - request.scheduled_ts)
            histograms.decode.add(decode)
            histograms.inference.add(output.last_token_ts - request.scheduled_ts)
            histograms.per_token.add(decode / max(length - 1, 1))
            histograms.prompt_len.add(len(state.prompt_token_ids))
            histograms.output_len.add(length)
        if state.finish_reason and state.metrics.num_generation_tokens:
            histograms.longest_output.add(max(len(c.token_ids) for c in state.completions.values()))

    def record_abort(self, state: OpenRequest) -> None:
        self._finished["abort"] += state.unfinished

    def record_step(self) -> None:
        total = self._scheduler.prompt_tokens_computed + self.generation_tokens
        if total > self._stepped_tokens:
            self._histograms.step_tokens.add(total - self._stepped_tokens)
            self._stepped_tokens = total

    def log_if_due(self, now: float) -> None:
        since, prompt_tokens, generation_tokens = self._logged
        if now - since >= _LOG_SECONDS:
            logger.info(
                "Input %.0f tokens/s, output %.0f tokens/s, %d running, %d waiting, cache %.0f%%",
                (self.prompt_tokens - prompt_tokens) / (now - since),
                (self.generation_tokens - generation_tokens) / (now - since),
                self._scheduler.num_running,
                self._scheduler.num_waiting,
                100 * self._cache_usage(),
            )
            self._logged = (now, self.prompt_tokens, self.generation_tokens)

    def snapshot(self) -> list[Metric]:
        scheduler, labels = self._scheduler, self.labels
        return [
            Gauge("vllm:num_requests_running", labels, scheduler.num_running),
            Gauge("vllm:num_requests_waiting", labels, scheduler.num_waiting),
            Gauge("vllm:kv_cache_usage_perc", labels, self._cache_usage()),
            Counter("vllm:prompt_tokens", labels, self.prompt_tokens),
            Counter("vllm:prompt_tokens_computed", labels, scheduler.prompt_tokens_computed),
            Counter("vllm:generation_tokens", labels, self.generation_tokens),
            Counter("vllm:num_preemptions", labels, scheduler.num_preemptions),
            Counter("vllm:prefix_cache_queries", labels, scheduler.prefix_cache_queries),
            Counter("vllm:prefix_cache_hits", labels, scheduler.prefix_cache_hits),
            *(
                Counter("vllm:request_success", labels | {"finished_reason": reason}, count)
                for reason, count in self._finished.items()
            ),
            *self._histograms.snapshot(labels),
            *self._draft_counters(),
        ]

    def _draft_counters(self) -> Iterator[Counter]:
        if (drafts := self._drafts) is None:
            return
        prefix, labels = "vllm:spec_decode_num", self.labels
        yield Counter(f"{prefix}_drafts", labels, drafts.num_spec_steps)
        yield Counter(f"{prefix}_draft_tokens", labels, drafts.num_draft_tokens)
        yield Counter(f"{prefix}_accepted_tokens", labels, drafts.num_accepted_draft_tokens)
        for at, count in enumerate(drafts.num_accepted_per_position):
            yield Counter(
                f"{prefix}_accepted_tokens_per_pos", labels | {"position": str(at)}, count
            )

    def _cache_usage(self) -> float:
        pool = self._scheduler.kv.pool
        return 1 - pool.num_free / pool.num_pages
