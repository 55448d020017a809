"""The engine with text on both sides, driven a step at a time."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vllm_rocm import checks
from vllm_rocm.core.sequence import Request, Update
from vllm_rocm.core.step_loop import EngineCore
from vllm_rocm.engine import kv_exchange
from vllm_rocm.engine.interrupts import uninterrupted
from vllm_rocm.engine.kv_exchange import KVExchange
from vllm_rocm.engine.request_builder import RequestBuilder, Settings
from vllm_rocm.engine.stats import Stats
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.inputs import PromptType
from vllm_rocm.kv_transfer_config import KVTransfer
from vllm_rocm.logger import logger
from vllm_rocm.metrics import Metric
from vllm_rocm.outputs import RequestMetrics, RequestOutput
from vllm_rocm.plan import BlockData
from vllm_rocm.sampling_params import SamplingParams, checked_copy
from vllm_rocm.text.open_request import OpenRequest
from vllm_rocm.text.tokenizer import load_tokenizer

LACKING_REQUEST_OPTIONS: dict[str, tuple[Any, ...]] = {
    "lora_request": (),
    "tokenization_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "guided_options_request": (),
}


class Prepared(NamedTuple):
    """A checked request that the scheduler has yet to get."""

    request: Request
    state: OpenRequest
    source: str | None  # the server that has its prompt's KV
    pull: Callable[[], BlockData | None] | None
    received: BlockData | None = None

    def with_kv(self) -> "Prepared":
        """It waits for that server."""
        return self._replace(source=None, pull=None, received=self.pull()) if self.pull else self


class LLMEngine:
    """Not thread-safe: call it from one thread at a time."""

    def __init__(self, engine_args: EngineArgs) -> None:
        # This imports torch and transformers, which takes seconds.
        from vllm_rocm.engine import startup

        args = replace(engine_args)
        config = startup.first_config(args)
        self._tokenizer = None if args.skip_tokenizer_init else load_tokenizer(config.args)
        if args.kv_transfer_config is not None:
            kv_exchange.secret_of(config)
            token_bytes = startup.survey(config).cache.transferred_bytes_per_token()
        started, executor = startup.start_workers(config)
        self._config = started.fitted_to(executor.num_blocks)
        self.model_config = self._config.model
        self._core = EngineCore(self._config.scheduler, executor)
        self._scheduler = self._core.scheduler
        self._builder = RequestBuilder(self._config, self._tokenizer)
        self._stats = Stats(self._scheduler, args.served_model_name or args.model)
        self._exchange = None
        if args.kv_transfer_config is not None:
            settings, digest = (
                KVTransfer.read(args.kv_transfer_config),
                startup.model_digest(config),
            )
            self._exchange = KVExchange(self._config, settings, digest, token_bytes)
        self._open: dict[str, OpenRequest] = {}
        self._undelivered: list[RequestOutput] = []

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLMEngine":
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | None = None,
        arrival_time: float | None = None,
        *,
        priority: int = 0,
        sampling_params: SamplingParams | None = None,
        **options: Any,
    ) -> str:
        """Queue a request, or raise ValueError and change nothing."""
        checks.known_options(options, (), ("trace_headers",), LACKING_REQUEST_OPTIONS)
        given = params or sampling_params  # the second is the older spelling
        settings = self._builder.settings(checked_copy(given))
        self._add(request_id, prompt, settings, arrival_time, priority)
        return request_id

    def _add(
        self, request_id: str, prompt: Any, settings: Settings, arrival: float | None, priority: int
    ) -> None:
        if checks.text("request_id", request_id) in self._open:
            raise ValueError(f"The request id {request_id!r} is already in use")
        self._submit(self._prepare(request_id, prompt, settings, arrival, priority).with_kv())

    def _prepare(
        self,
        request_id: str,
        prompt: Any,
        settings: Settings,
        arrival_time: float | None,
        priority: int,
        seed: int | None = None,
    ) -> Prepared:
        """The slow half of adding a request. Another thread may do it while steps run."""
        if arrival_time is None:
            arrival_time = time.time()
        arrival_time = checks.number("arrival_time", arrival_time, 0, 1e12)
        request, text = self._builder.build(request_id, prompt, settings, priority, seed)
        metrics = RequestMetrics(arrival_time, queued_ts=time.monotonic())
        given = prompt.get("kv_transfer_params") if isinstance(prompt, Mapping) else None
        transfer, source, pull = kv_exchange.read_params(given), None, None
        if (exchange := self._exchange) is not None:
            if exchange.address and transfer.get("do_remote_decode"):
                request = replace(request, exports_kv=kv_exchange.can_move(request))
            if source := exchange.source_for(request, transfer):
                name = transfer.get("remote_request_id")
                pull = partial(exchange.pull, request, source, name, time.monotonic())
        state = OpenRequest(
            request_id, text, request.prompt[:], settings.style, metrics, self._stats.no_drafts
        )
        return Prepared(request, state, source, pull)

    def _submit(self, prepared: Prepared) -> None:
        with uninterrupted():
            self._open[prepared.request.request_id] = prepared.state
            self._scheduler.add(prepared.request, prepared.received)

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests and free their blocks. Unknown and finished ids are passed over."""
        with uninterrupted():
            ids = {request_ids} if isinstance(request_ids, str) else set(request_ids)
            for request_id in ids & self._open.keys():
                self._close(request_id, "abort")
            self._undelivered = [o for o in self._undelivered if o.request_id not in ids]

    def step(self) -> list[RequestOutput]:
        """Run one step. Returns the requests that have news, which may be none."""
        # A Ctrl-C surfaces as the block ends; the next call then delivers this step's outputs.
        with uninterrupted():
            updates = self._core.step()
            with self._core.executor.span("detokenize"):
                now = time.monotonic()
                self._undelivered += self._outputs(updates, now)
        if not self._config.args.disable_log_stats:
            self._stats.log_if_due(now)
        outputs, self._undelivered = self._undelivered, []
        return outputs

    def _outputs(self, updates: list[Update], now: float) -> list[RequestOutput]:
        new_tokens: dict[OpenRequest, int] = {}
        for update in updates:
            if (state := self._open.get(update.request_id)) is None:
                continue
            count, ended = state.take(update)
            new_tokens[state] = new_tokens.get(state, 0) + count
            if update.drafted and count:
                self._stats.record_drafts(min(update.accepted, count))
            family = update.family
            if self._exchange and family.request.exports_kv and ended and state.finish_reason:
                state.kv_transfer_params = self._exchange.offer(family.request, family.exported)
                family.exported = None
            if update.error:
                logger.error("Request %r failed: %s", update.request_id, update.error)
            if ended and update.finish_reason is None:  # at a stop string
                self._scheduler.abort(update.request_id, update.index)
        for state, count in new_tokens.items():
            if count:
                self._stats.record_tokens(state.metrics, len(state.prompt_token_ids), count, now)
            if state.finish_reason is not None:
                self._close(state.request_id, state.finish_reason)
        return list(filter(None, (state.report() for state in new_tokens)))

    def _close(self, request_id: str, reason: str) -> None:
        self._scheduler.abort(request_id)
        self._stats.record_finish(self._open.pop(request_id).metrics, reason)

    def has_unfinished_requests(self) -> bool:
        return bool(self._open or self._undelivered)

    def get_num_unfinished_requests(self) -> int:
        return len(self._open)

    def get_tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise ValueError("With skip_tokenizer_init there is no tokenizer")
        return self._tokenizer

    def get_metrics(self) -> list[Metric]:
        transfers = self._exchange.metrics(self._stats.labels) if self._exchange else []
        return self._stats.snapshot() + transfers

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Returns False, and does nothing, if requests are running and are not to be recomputed."""
        if self._scheduler.running and not reset_running_requests:
            return False
        with uninterrupted():
            self._scheduler.restart()
        return True

    def check_health(self) -> None:
        """Raises RuntimeError if a rank has died."""
        self._core.executor.check_health()

    def start_profile(self) -> None:
        self._core.executor.start_profile()

    def stop_profile(self) -> Path:
        """Write the trace under VLLM_TORCH_PROFILER_DIR and return its file."""
        path = self._core.executor.stop_profile()
        logger.info("Wrote the profile to %s", path)
        return path
