"""What an `EngineClient` sends to its engine, and how the answers reach their streams."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from vllm_rocm.engine.output_stream import OutputStream
from vllm_rocm.engine.request_builder import is_constrained
from vllm_rocm.lora.request import LoRARequest
from vllm_rocm.outputs import RequestOutput
from vllm_rocm.sampling_params import RequestOutputKind, SamplingParams
from vllm_rocm.text.reply_form import ReplyForm

_QUICK_ENTRIES, _QUICK_PROMPTS = 256, 4


class EngineDeadError(RuntimeError):
    pass


@dataclass(frozen=True)
class Order:
    """Prompts with the same settings, which are sent and checked once for them all."""

    prompts: list[dict[str, Any]]  # each with its token ids
    params: SamplingParams  # a checked copy
    arrival: float
    priority: int
    form: ReplyForm | None = None
    seeds: list[int | None] | None = None  # one a prompt, for params that have none
    lora: LoRARequest | None = None

    def for_the_engine(self) -> "Order":
        """Log-probabilities come back a step at a time: all at once they would hold up a step."""
        params = copy.copy(self.params)
        if params.output_kind is RequestOutputKind.CUMULATIVE or params.logprobs is not None:
            params.output_kind = RequestOutputKind.DELTA
        return replace(self, prompts=[p | {"prompt": None} for p in self.prompts], params=params)

    def streams(self, request_ids: list[str]) -> list[OutputStream]:
        outputs = (
            RequestOutput(name, prompt.get("prompt"), prompt["prompt_token_ids"], None, [], False)
            for name, prompt in zip(request_ids, self.prompts, strict=True)
        )
        return [OutputStream(output, self.params) for output in outputs]

    @property
    def is_slow_to_check(self) -> bool:
        params = self.params
        lists = (params.allowed_token_ids, params.logit_bias, params.stop_token_ids)
        entries = sum(len(each or ()) for each in (*lists, *(params.stop or ())))
        is_long = entries > _QUICK_ENTRIES or len(self.prompts) > _QUICK_PROMPTS
        is_long |= any("images" in prompt for prompt in self.prompts)
        return bool(is_long or self.lora or params.bad_words or is_constrained(params, self.form))


class OutputDispatcher:
    """Hands the engine's messages to the event loops that wait for them."""

    def __init__(self) -> None:
        self.streams: dict[str, OutputStream] = {}
        self.calls: dict[int, Future[Any]] = {}
        self.death: Future[str] = Future()  # why the engine has stopped

    def run(self, messages: Iterable[tuple[Any, ...]]) -> None:
        why = "The engine has stopped"
        try:
            for kind, first, second in messages:
                if kind == "news":
                    self._deliver(_accept_or_fail, first)
                    self._deliver(_extend, second)
                elif kind == "died":
                    why += f": {first}"
                elif (answer := self.calls.get(first)) and answer.set_running_or_notify_cancel():
                    answer.set_result(second)
        finally:
            self.death.set_result(why)
            self._deliver(
                _accept_or_fail, [(name, EngineDeadError(why)) for name in list(self.streams)]
            )
            for answer in list(self.calls.values()):
                if not answer.done() and answer.set_running_or_notify_cancel():
                    answer.set_exception(EngineDeadError(why))

    def _deliver(self, apply: Callable[..., None], entries: list[tuple[Any, ...]]) -> None:
        by_loop = defaultdict(list)
        for name, *rest in entries:
            if stream := self.streams.get(name):
                by_loop[stream.loop].append((stream, *rest))
        for loop, work in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_apply_all, apply, work)


def _apply_all(apply: Callable[..., None], work: list[tuple[Any, ...]]) -> None:
    for stream, *rest in work:
        if not stream.output.finished:
            apply(stream, *rest)


def _accept_or_fail(stream: OutputStream, refusal: Exception | None) -> None:
    if refusal is not None:
        stream.fail(refusal)
    elif not stream.accepted.done():
        stream.accepted.set_result(None)


def _extend(stream: OutputStream, scores: Any, deltas: Any, metrics: Any, extras: Any) -> None:
    output = stream.output
    output.prompt_logprobs = scores or output.prompt_logprobs
    output.num_cached_tokens, output.kv_transfer_params = extras
    output.metrics, output.finished = metrics, metrics is not None
    stream.take([stream.output_class(*delta) for delta in deltas])
