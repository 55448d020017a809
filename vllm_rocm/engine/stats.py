"""Counts what the engine does, for `get_metrics` and the periodic log line."""

import bisect
import itertools
import time
from collections.abc import Iterator

from vllm_rocm.core.scheduler import Scheduler
from vllm_rocm.logger import logger
from vllm_rocm.metrics import Counter, Gauge, Histogram, Metric
from vllm_rocm.outputs import RequestMetrics, SpecDecodeMetrics

_LOG_SECONDS = 10.0
_BOUNDS = tuple(step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5, 7.5))


class _Durations:
    def __init__(self) -> None:
        self.counts, self.total = [0] * (len(_BOUNDS) + 1), 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(_BOUNDS, seconds)] += 1
        self.total += seconds

    def histogram(self, name: str, labels: dict[str, str]) -> Histogram:
        bounds = [*(f"{bound:g}" for bound in _BOUNDS), "+Inf"]
        buckets = dict(zip(bounds, itertools.accumulate(self.counts), strict=True))
        return Histogram(f"vllm:{name}", labels, buckets["+Inf"], self.total, buckets)


class Stats:
    def __init__(self, scheduler: Scheduler, model_name: str) -> None:
        self._scheduler, self.labels = scheduler, {"model_name": model_name}
        self.prompt_tokens = self.generation_tokens = 0
        self._finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._first_token, self._between_tokens = _Durations(), _Durations()
        self._end_to_end, self._queued = _Durations(), _Durations()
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

    def record_tokens(
        self, request: RequestMetrics, prompt_len: int, count: int, now: float
    ) -> None:
        if request.num_generation_tokens:
            self._between_tokens.add(now - request.last_token_ts)
        else:
            request.first_token_ts = now
            request.first_token_latency = time.time() - request.arrival_time
            self._first_token.add(request.first_token_latency)
            self._queued.add(request.scheduled_ts - request.queued_ts)
            self.prompt_tokens += prompt_len
        request.last_token_ts = now
        request.num_generation_tokens += count
        self.generation_tokens += count

    def record_finish(self, request: RequestMetrics, reason: str) -> None:
        self._finished[reason] += 1
        self._end_to_end.add(time.time() - request.arrival_time)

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
            self._first_token.histogram("time_to_first_token_seconds", labels),
            self._between_tokens.histogram("inter_token_latency_seconds", labels),
            self._end_to_end.histogram("e2e_request_latency_seconds", labels),
            self._queued.histogram("request_queue_time_seconds", labels),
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
