"""The step loop with text on both sides. `LLM`, `LLMEngine` and the engine's process drive it."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from vllm_rocm import checks
from vllm_rocm.core.sequence import Request, Update
from vllm_rocm.core.step_loop import EngineCore
from vllm_rocm.engine import kv_exchange
from vllm_rocm.engine.control import Control
from vllm_rocm.engine.image_queue import ImageQueue
from vllm_rocm.engine.interrupts import uninterrupted
from vllm_rocm.engine.kv_exchange import KVExchange
from vllm_rocm.engine.pooling_builder import PoolingBuilder
from vllm_rocm.engine.request_builder import RequestBuilder, Settings
from vllm_rocm.engine.stats import Stats
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.kv_transfer_config import KVTransfer
from vllm_rocm.logger import logger
from vllm_rocm.lora.request import LoRARequest
from vllm_rocm.metrics import Metric
from vllm_rocm.outputs import RequestMetrics, RequestOutput
from vllm_rocm.plan import BlockData
from vllm_rocm.text.image_prompts import PromptImage
from vllm_rocm.text.open_request import OpenRequest
from vllm_rocm.text.tokenizer import load_tokenizer


class PreparedRequest(NamedTuple):
    """A checked request that the scheduler has yet to get."""

    request: Request
    state: OpenRequest
    kv_source: str | None  # the server that has its prompt's KV
    pull: Callable[[], BlockData | None] | None
    images: list[PromptImage]
    received_kv: BlockData | None = None

    def with_kv(self) -> "PreparedRequest":
        """Pulls the KV, and so waits for that server."""
        if self.pull is None:
            return self
        return self._replace(kv_source=None, pull=None, received_kv=self.pull())


class TextEngine:
    """Not thread-safe: call it from one thread at a time."""

    def __init__(self, engine_args: EngineArgs, adapters: Iterable[LoRARequest] = ()) -> None:
        # This imports torch and transformers, which takes seconds.
        from vllm_rocm.engine import startup

        args = replace(engine_args)
        config = startup.first_config(args)
        self.tokenizer = None if args.skip_tokenizer_init else load_tokenizer(config.args)
        if args.kv_transfer_config is not None:
            kv_exchange.secret_of(config)
            block_bytes = startup.transferred_block_bytes(config)
        started, self.executor = startup.start_workers(config)
        self.config = started.fitted_to(self.executor.pool.longest)
        self._core = EngineCore(self.config.scheduler, self.executor)
        self.scheduler, self.control = self._core.scheduler, Control(self._core)
        self.model_info = startup.ModelInfo(self.config)
        builder = PoolingBuilder if config.model.pooling else RequestBuilder
        self.builder = builder(self.config, self.tokenizer, self.executor.pool)
        for adapter in adapters:
            self.builder.adapters.add(adapter)
        self._image_queue = ImageQueue(self.builder.image_prompts, self.scheduler)
        model_name = args.served_model_name or args.model
        self.stats = Stats(self.scheduler, model_name, self.config.model.max_model_len)
        self.exchange = None
        if args.kv_transfer_config is not None:
            settings = KVTransfer.read(args.kv_transfer_config)
            digest = startup.model_digest(config)
            self.exchange = KVExchange(self.config, settings, digest, block_bytes)
        self.open_requests: dict[str, OpenRequest] = {}
        self._undelivered: list[RequestOutput] = []

    def add(
        self, request_id: str, prompt: Any, settings: Settings, arrival: float | None, priority: int
    ) -> None:
        """Queue a request, or raise ValueError and change nothing."""
        if checks.text("request_id", request_id) in self.open_requests:
            raise ValueError(f"The request id {request_id!r} is already in use")
        self.submit(self.prepare(request_id, prompt, settings, arrival, priority).with_kv())

    def prepare(
        self,
        request_id: str,
        prompt: Any,
        settings: Settings,
        arrival_time: float | None,
        priority: int,
        seed: int | None = None,
    ) -> PreparedRequest:
        """The slow half of adding a request. Another thread may do it while steps run."""
        if arrival_time is None:
            arrival_time = time.time()
        arrival_time = checks.number("arrival_time", arrival_time, 0, 1e12)
        request, text, images = self.builder.build(request_id, prompt, settings, priority, seed)
        metrics = RequestMetrics(arrival_time, queued_ts=time.monotonic())
        given = prompt.get("kv_transfer_params") if isinstance(prompt, Mapping) else None
        transfer, source, pull = kv_exchange.read_params(given), None, None
        if (exchange := self.exchange) is not None:
            if exchange.address and transfer.get("do_remote_decode"):
                request = replace(request, exports_kv=kv_exchange.can_move(request))
            if source := exchange.source_for(request, transfer):
                name = transfer.get("remote_request_id")
                pull = partial(exchange.pull, request, source, name, time.monotonic())
        state = OpenRequest(
            request_id,
            text,
            request.prompt[:],
            settings.style,
            metrics,
            self.stats.empty_draft_metrics,
        )
        return PreparedRequest(request, state, source, pull, images)

    def submit(self, prepared: PreparedRequest) -> None:
        with uninterrupted():
            self.open_requests[prepared.request.request_id] = prepared.state
            if prepared.images:
                self._image_queue.add(prepared.request, prepared.images)
            else:
                self.scheduler.add(prepared.request, prepared.received_kv)

    def abort(self, request_ids: Iterable[str]) -> None:
        with uninterrupted():
            ids = set(request_ids)
            for request_id in ids & self.open_requests.keys():
                self.stats.record_abort(self._close(request_id))
            self._undelivered = [o for o in self._undelivered if o.request_id not in ids]
            updates = self.scheduler.updates  # that a call to the workers has collected
            updates[:] = [each for each in updates if each.request_id not in ids]

    def step(self) -> list[RequestOutput]:
        # A Ctrl-C surfaces as the block ends; the next call then delivers this step's outputs.
        with uninterrupted():
            self.control.prepare_step()
            self._image_queue.feed(waits=self.config.args.is_one_of_several_engines)
            updates = self._core.step()
            with self.executor.span("detokenize"):
                now = time.monotonic()
                self._undelivered += self._outputs(updates, now)
        if not self.config.args.disable_log_stats:
            self.stats.log_if_due(now)
        outputs, self._undelivered = self._undelivered, []
        return outputs

    def put_back(self, outputs: list[RequestOutput]) -> None:
        """The next step returns them again, before its own."""
        self._undelivered[:0] = outputs

    def _outputs(self, updates: list[Update], now: float) -> list[RequestOutput]:
        with_news: dict[OpenRequest, None] = {}
        for update in updates:
            if (state := self.open_requests.get(update.request_id)) is None:
                continue
            count, ended = state.take(update)
            output = state.completions[update.index]
            if state.has_report:
                with_news[state] = None
            if count or update.vector is not None:
                self.stats.record_tokens(state, output, count, now)
            if ended:
                self.stats.record_finish(state, output)
            if update.drafted and count:
                self.stats.record_drafts(min(update.accepted, count))
            group = update.group
            if self.exchange and group.request.exports_kv and ended and state.finish_reason:
                state.kv_transfer_params = self.exchange.offer(group.request, group.exported_kv)
                group.exported_kv = None
            if update.error:
                logger.error("Request %r failed: %s", update.request_id, update.error)
            if ended and update.finish_reason is None:  # at a stop string
                self.scheduler.abort(update.request_id, update.index)
        self.stats.record_step()
        for state in with_news:
            if state.finish_reason is not None:
                self._close(state.request_id)
        return [state.report() for state in with_news]

    def _close(self, request_id: str) -> OpenRequest:
        self.scheduler.abort(request_id)
        self._image_queue.drop(request_id)
        return self.open_requests.pop(request_id)

    def has_unfinished_requests(self) -> bool:
        return bool(self.open_requests or self._undelivered)

    def get_metrics(self) -> list[Metric]:
        transfers = self.exchange.metrics(self.stats.labels) if self.exchange else []
        return self.stats.snapshot() + transfers

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        if self.scheduler.running and not reset_running_requests:
            return False
        with uninterrupted():
            self.scheduler.restart()
        return True
