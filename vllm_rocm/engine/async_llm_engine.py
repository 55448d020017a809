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
from collections.abc import AsyncIterator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from vllm_rocm import checks
from vllm_rocm.distributed.channel import Channel, encoded
from vllm_rocm.engine.llm_engine import LACKING_REQUEST_OPTIONS
from vllm_rocm.engine.messages import EngineDeadError as EngineDeadError
from vllm_rocm.engine.messages import Order, Router
from vllm_rocm.engine.output_stream import OutputStream, joined, scores_in, unpacked
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.executor import child
from vllm_rocm.inputs import PromptType
from vllm_rocm.metrics import Metric
from vllm_rocm.outputs import CompletionOutput, RequestOutput
from vllm_rocm.sampling_params import RequestOutputKind, SamplingParams, checked_copy
from vllm_rocm.text.encoding import encode_within
from vllm_rocm.text.tokenizer import load_tokenizer
from vllm_rocm.text.vocabulary import Vocabulary, logprobs_at
from vllm_rocm.weights.repository import pinned

_QUICK_SCORES = 4096  # that are turned into objects without leaving the event loop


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
            self._process = child.spawn("vllm_rocm.engine.process", [theirs.fileno()])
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
        self.vocabulary = None if self.tokenizer is None else Vocabulary(self.tokenizer)
        self._router, self._serial = Router(), itertools.count()
        self._names: dict[str, str] = {}  # by the caller's id, which may be used again at once
        self._unsent: dict[str, object] = {}  # ids whose prompts are still being read
        self._sender = ThreadPoolExecutor(1)  # a large message waits for the engine to read it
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
        if checks.text("request_id", request_id) in self._unsent:
            raise ValueError(f"The request id {request_id!r} is already in use")
        reading = asyncio.to_thread(self._order, prompt, sampling_params, time.time(), priority)
        self._unsent[request_id] = reading
        try:
            order = await reading
        finally:
            if not (aborted := self._unsent.get(request_id) is not reading):
                del self._unsent[request_id]
        if aborted:
            (stream := order.streams([request_id])[0]).abort()
            yield await anext(stream)
            return
        so_far: dict[int, CompletionOutput] = {}
        prompt_logprobs = None
        async with self._opened([request_id], order) as (stream,):
            async for output in stream:
                await self._describe_scores(output, order.params)
                if order.params.output_kind is RequestOutputKind.CUMULATIVE:
                    for each in output.outputs:
                        before = so_far.get(each.index)
                        so_far[each.index] = joined([before, each]) if before else each
                    output.outputs = [replace(so_far[index]) for index in sorted(so_far)]
                    output.prompt_logprobs = prompt_logprobs = (
                        output.prompt_logprobs or prompt_logprobs
                    )
                yield output

    def _order(self, prompt: Any, params: Any, arrival: float, priority: int) -> Order:
        """Here, on a thread: in the engine's process this would hold up every request."""
        params = checked_copy(params)
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        if (ids := prompt.get("prompt_token_ids")) is None:
            text, most = checks.text("prompt", prompt.get("prompt")), self.max_model_len
            ids = encode_within(self._given_tokenizer(), text, most, add_special_tokens=True)
        tokenized = {**prompt, "prompt_token_ids": checks.items("prompt_token_ids", ids)}
        return Order([tokenized], params, arrival, priority)

    async def _describe_scores(self, output: RequestOutput, params: SamplingParams) -> None:
        vocabulary = self.vocabulary if params.detokenize else None
        scored: list[tuple[list[int], Any]] = [(o.token_ids, o.logprobs) for o in output.outputs]
        scored.append((output.prompt_token_ids, output.prompt_logprobs))

        def describe() -> None:
            for tokens, scores in scored:
                for at, score in enumerate(unpacked(scores or ())):
                    scores[at] = score and logprobs_at(tokens[at], score, vocabulary)

        if sum(scores_in(scores) for _, scores in scored) > _QUICK_SCORES:
            await asyncio.to_thread(describe)
        else:
            describe()

    @asynccontextmanager
    async def _opened(self, ids: list[str], order: Order) -> AsyncIterator[list[OutputStream]]:
        """Raises unless the engine takes all the prompts. Leaving aborts what has not ended."""
        if taken := self._names.keys() & ids:
            raise ValueError(f"The request id {min(taken)!r} is already in use")
        try:  # packed on its own, so that one which cannot be unpacked fails alone
            packed = encoded(order.for_the_engine())
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ValueError(f"The request cannot be sent to the engine: {error}") from None
        names, streams = [f"{each}#{next(self._serial)}" for each in ids], order.streams(ids)
        self._names.update(zip(ids, names, strict=True))
        self._router.streams.update(zip(names, streams, strict=True))
        try:
            await self.check_health()
            self._send("add", names, packed, order.is_slow_to_check)
            for stream in streams:
                await stream.accepted
            yield streams
        finally:
            for stream in streams:
                if not stream.accepted.cancel() and not stream.accepted.cancelled():
                    stream.accepted.exception()  # so that asyncio does not report it as unseen
            own = zip(ids, names, strict=True)
            self._drop([each for each, name in own if self._names.get(each) == name])

    def _send(self, *message: Any) -> None:
        self._sender.submit(self._channel.send, *message)

    def _drop(self, request_ids: list[str]) -> list[OutputStream]:
        """Returns the streams that had not ended."""
        names = map(self._names.pop, request_ids)
        streams = {name: self._router.streams.pop(name) for name in names}
        if unfinished := [name for name in streams if not streams[name].output.finished]:
            self._send("abort", unfinished)
        return [streams[name] for name in unfinished]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Its generator ends with the finish reason `abort`. Unknown ids are passed over."""
        ids = {request_id} if isinstance(request_id, str) else set(request_id)
        for each in ids & self._unsent.keys():
            del self._unsent[each]
        for stream in self._drop(list(ids & self._names.keys())):
            stream.abort()

    async def get_tokenizer(self) -> Any:
        return self._given_tokenizer()

    def _given_tokenizer(self) -> Any:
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
            self._send("call", call, method)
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


def _stop(channel: Channel, process: subprocess.Popen[bytes]) -> None:
    channel.close()
    child.reap([process])
