"""The engine for asyncio programs. It runs in a process of its own."""

import asyncio
import itertools
import pickle
import secrets
import socket
import subprocess
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from vllm_rocm import checks
from vllm_rocm.distributed.channel import Channel, encoded
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.llm_engine import LACKING_REQUEST_OPTIONS
from vllm_rocm.entrypoints.output_stream import OutputStream
from vllm_rocm.executor import child
from vllm_rocm.inputs import PromptType
from vllm_rocm.metrics import Metric
from vllm_rocm.models.repository import pinned
from vllm_rocm.outputs import CompletionOutput, RequestOutput
from vllm_rocm.sampling_params import RequestOutputKind, SamplingParams
from vllm_rocm.text.tokenizer import encode, load_tokenizer

_QUICK_ENTRIES = 256


class EngineDeadError(RuntimeError):
    pass


class AsyncLLMEngine:
    def __init__(self, engine_args: EngineArgs) -> None:
        """Returns once the engine is ready."""
        # Replicas and restarts of a service must not repeat each other's samples.
        seed = secrets.randbits(64) if engine_args.seed is None else engine_args.seed
        args = pinned(replace(engine_args, seed=seed))
        if callable(args.hf_overrides):
            raise ValueError("hf_overrides must be a dict here: the engine is another process")
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = child.spawn("vllm_rocm.entrypoints.engine_process", [theirs.fileno()])
        self._channel = Channel(ours)
        self._stop = weakref.finalize(self, _stop, self._channel, self._process)
        try:
            self._start(args)
        except BaseException:
            self._stop()
            raise

    def _start(self, args: EngineArgs) -> None:
        self._channel.send(args)
        trouble, messages = None, self._channel.messages()
        try:
            self.tokenizer = None if args.skip_tokenizer_init else load_tokenizer(args)
        except ValueError as error:  # a wrong model name is better told by the engine
            trouble = error
        kind, *facts = next(messages, ("failed", "The engine's process died while it started"))
        if kind == "failed" or trouble:
            raise ValueError(facts[0] if kind == "failed" else trouble)
        self.max_model_len, self.max_num_seqs, self.sampling_defaults = facts
        self._router, self._serial = _Router(), itertools.count()
        self._names: dict[str, str] = {}  # by the caller's id, which may be used again at once
        threading.Thread(target=self._router.run, args=(messages,), daemon=True).start()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "AsyncLLMEngine":
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        priority: int = 0,
        **options: Any,
    ) -> AsyncIterator[RequestOutput]:
        """Closing or cancelling the generator aborts the request."""
        checks.known_options(options, (), ("trace_headers",), LACKING_REQUEST_OPTIONS)
        async with self._opened(prompt, sampling_params, request_id, priority) as stream:
            await stream.accepted
            async for output in stream:
                yield output

    @asynccontextmanager
    async def _opened(
        self, prompt: Any, params: SamplingParams, request_id: str, priority: int
    ) -> AsyncIterator[OutputStream]:
        if not isinstance(params, SamplingParams):
            raise checks.invalid("sampling_params", "a SamplingParams", params)
        arrival, prompt = time.time(), await self._tokenized(prompt)
        if checks.text("request_id", request_id) in self._names:
            raise ValueError(f"The request id {request_id!r} is already in use")
        stream = OutputStream(request_id, prompt.pop("prompt", None), params)
        if params.output_kind is RequestOutputKind.CUMULATIVE:
            params = replace(params, output_kind=RequestOutputKind.DELTA)
        try:  # packed on its own, so that one which cannot be unpacked fails alone
            packed = encoded(prompt, params, arrival, priority)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ValueError(f"The request cannot be sent to the engine: {error}") from None
        name = self._names[request_id] = f"{request_id}#{next(self._serial)}"
        self._router.streams[name] = stream
        try:
            await self.check_health()
            self._channel.send("add", name, packed, _is_slow_to_check(params))
            yield stream
        finally:
            if stream.accepted.done() and not stream.accepted.cancelled():
                stream.accepted.exception()  # so that asyncio does not report it as unseen
            stream.accepted.cancel()
            if self._names.get(request_id) == name:
                self._drop(request_id)

    async def _tokenized(self, prompt: Any) -> dict[str, Any]:
        """Here, on a thread: in the engine's process a long text would hold up every request."""
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        if prompt.get("prompt_token_ids") is not None:
            return dict(prompt)
        text = checks.text("prompt", prompt.get("prompt"))
        ids = await asyncio.to_thread(
            encode, await self.get_tokenizer(), text, add_special_tokens=True
        )
        return {**prompt, "prompt_token_ids": ids}

    def _drop(self, request_id: str) -> OutputStream:
        name = self._names.pop(request_id)
        if not (stream := self._router.streams.pop(name)).output.finished:
            self._channel.send("abort", name)
        return stream

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Its generator ends with the finish reason `abort`. Unknown ids are passed over."""
        for each in [request_id] if isinstance(request_id, str) else list(request_id):
            if each in self._names and not (stream := self._drop(each)).output.finished:
                stream.abort()

    async def get_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("With skip_tokenizer_init there is no tokenizer")
        return self.tokenizer

    async def get_metrics(self) -> list[Metric]:
        return list(await self._call("get_metrics"))

    async def reset_prefix_cache(self) -> bool:
        return bool(await self._call("reset_prefix_cache"))

    async def _call(self, method: str) -> Any:
        call, answer = next(self._serial), Future[Any]()
        self._router.calls[call] = answer
        try:
            await self.check_health()
            self._channel.send("call", call, method)
            return await asyncio.wrap_future(answer)
        finally:
            del self._router.calls[call]

    @property
    def errored(self) -> bool:
        return self._router.died.done()

    async def check_health(self) -> None:
        if self.errored:
            raise self._router.error()

    def shutdown(self) -> None:
        """Open requests raise `EngineDeadError`. Dropping the engine does the same."""
        self._stop()


def _is_slow_to_check(params: SamplingParams) -> bool:
    lists = (params.allowed_token_ids, params.logit_bias, params.stop_token_ids, params.stop)
    is_long = sum(len(each or ()) for each in lists) > _QUICK_ENTRIES
    has_grammar = params.structured_outputs or params.guided_decoding
    return bool(has_grammar or params.bad_words or is_long)


class _Router:
    """Hands the engine's messages to the event loops that wait for them."""

    def __init__(self) -> None:
        self.streams: dict[str, OutputStream] = {}
        self.calls: dict[int, Future[Any]] = {}
        self.died: Future[None] = Future()
        self._cause = ""

    def error(self) -> EngineDeadError:
        return EngineDeadError(f"The engine has stopped{self._cause}")

    def run(self, messages: Iterable[tuple[Any, ...]]) -> None:
        try:
            for kind, first, second in messages:
                if kind == "news":
                    self._deliver(_judge, first)
                    self._deliver(_extend, second)
                elif kind == "died":
                    self._cause = f": {first}"
                elif (answer := self.calls.get(first)) and answer.set_running_or_notify_cancel():
                    answer.set_result(second)
        finally:
            self.died.set_result(None)
            self._deliver(_judge, [(name, self.error()) for name in list(self.streams)])
            for answer in list(self.calls.values()):
                if not answer.done() and answer.set_running_or_notify_cancel():
                    answer.set_exception(self.error())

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


def _judge(stream: OutputStream, verdict: list[int] | Exception) -> None:
    if isinstance(verdict, Exception):
        stream.fail(verdict)
    elif not stream.accepted.done():
        stream.output.prompt_token_ids = verdict
        stream.accepted.set_result(None)


def _extend(stream: OutputStream, scores: Any, deltas: Any, metrics: Any, about: Any) -> None:
    output = stream.output
    output.prompt_logprobs = scores or output.prompt_logprobs
    output.num_cached_tokens, output.kv_transfer_params = about
    output.metrics, output.finished = metrics, metrics is not None
    stream.take([CompletionOutput(*delta) for delta in deltas])


def _stop(channel: Channel, process: subprocess.Popen[bytes]) -> None:
    channel.close()
    child.reap([process])
