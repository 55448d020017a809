"""Hands the engine's messages to the event loops that wait for them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from vllm_rocm.engine.output_stream import OutputStream
from vllm_rocm.pooling import Pooling


class EngineDeadError(RuntimeError):
    pass


class EngineFacts(NamedTuple):
    """The first message of an engine that has started."""

    max_model_len: int  # as fitted to the KV cache
    max_num_seqs: int
    sampling_defaults: dict[str, Any]
    vision: Any  # as `ImagePrompts` takes it
    pooling: Pooling | None


class OutputDispatcher:
    def __init__(self) -> None:
        self.streams: dict[str, OutputStream] = {}
        self.calls: dict[int, Future[Any]] = {}
        self.death: Future[str] = Future()  # why the engine has stopped

    def run(self, messages: Iterable[tuple[Any, ...]]) -> None:
        why = "The engine has stopped"
        try:
            for message in messages:
                match message:
                    case "news", verdicts, outputs:
                        self._deliver(_accept_or_fail, verdicts)
                        self._deliver(_extend, outputs)
                    case "answer", number, outcome:
                        answer = self.calls.get(number)
                        if answer and answer.set_running_or_notify_cancel():
                            answer.set_result(outcome)
                    case "died", cause:
                        why += f": {cause}"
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
