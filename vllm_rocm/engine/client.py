"""Starts an engine in a process of its own, and talks to it, for `AsyncLLMEngine` and servers."""

import asyncio
import itertools
import pickle
import secrets
import subprocess
import threading
import weakref
from collections.abc import AsyncIterator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from vllm_rocm.distributed.channel import Channel, encoded
from vllm_rocm.engine.control import check_sleep
from vllm_rocm.engine.dispatcher import EngineDeadError, EngineFacts, OutputDispatcher
from vllm_rocm.engine.order import Order
from vllm_rocm.engine.output_stream import OutputStream
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.executor import calls, child
from vllm_rocm.lora.request import LoRARequest
from vllm_rocm.metrics import Metric
from vllm_rocm.option_values import image_limit
from vllm_rocm.text.image_prompts import ImagePrompts
from vllm_rocm.text.tokenizer import load_tokenizer
from vllm_rocm.text.vocabulary import Vocabulary
from vllm_rocm.weights.repository import pinned


class EngineClient:
    def __init__(self, engine_args: EngineArgs, adapters: Sequence[LoRARequest] = ()) -> None:
        """Returns once the engine is ready."""
        # Replicas and restarts of a service must not repeat each other's samples.
        seed = secrets.randbits(64) if engine_args.seed is None else engine_args.seed
        args = pinned(replace(engine_args, seed=seed))
        if callable(args.hf_overrides):
            raise ValueError("hf_overrides must be a dict here: the engine is another process")
        if args.is_one_of_several_engines:  # their requests would arrive at different steps
            raise ValueError("external_launcher with several ranks needs LLM or LLMEngine")
        self._args = args
        self._process, self._channel = child.spawn_connected("vllm_rocm.engine.process")
        self._stop = weakref.finalize(self, _stop, self._channel, self._process)
        try:
            self._channel.send(args, adapters)
            self._start(args)
        except BaseException:
            self._stop()
            raise

    def _start(self, args: EngineArgs) -> None:
        tokenizer_error, messages = None, self._channel.messages()
        try:
            self.tokenizer = None if args.skip_tokenizer_init else load_tokenizer(args)
        except ValueError as error:  # a wrong model name is better told by the engine
            tokenizer_error = error
        kind, answer = next(messages, ("failed", "The engine's process died while it started"))
        if kind == "failed" or tokenizer_error:
            raise ValueError(answer if kind == "failed" else tokenizer_error)
        facts: EngineFacts = answer
        self.max_model_len, self.max_num_seqs = facts.max_model_len, facts.max_num_seqs
        self.sampling_defaults, self.pooling = facts.sampling_defaults, facts.pooling
        limit = image_limit(args.limit_mm_per_prompt)
        self.image_prompts = ImagePrompts(
            facts.vision, self.tokenizer, self.max_model_len, limit, cached_images=0
        )
        self.vocabulary = None if self.tokenizer is None else Vocabulary(self.tokenizer)
        self._dispatcher, self._serial = OutputDispatcher(), itertools.count()
        self.death = self._dispatcher.death
        # The engine knows a request by a unique name, since its id may be used again at once.
        self._names: dict[str, str] = {}
        self._sender = ThreadPoolExecutor(1)  # a large message waits for the engine to read it
        threading.Thread(target=self._dispatcher.run, args=(messages,), daemon=True).start()

    @asynccontextmanager
    async def open(self, ids: list[str], order: Order) -> AsyncIterator[list[OutputStream]]:
        """Raises unless the engine takes all the prompts. Leaving aborts what has not ended."""
        if taken := self._names.keys() & ids:
            raise ValueError(f"The request id {min(taken)!r} is already in use")
        try:  # packed on its own, so that one which cannot be unpacked fails alone
            packed = encoded(order.for_the_engine())
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ValueError(f"The request cannot be sent to the engine: {error}") from None
        names, streams = [f"{each}#{next(self._serial)}" for each in ids], order.streams(ids)
        self._names.update(zip(ids, names, strict=True))
        self._dispatcher.streams.update(zip(names, streams, strict=True))
        try:
            self.check_health()
            self._send("add", names, packed, order.is_slow_to_check)
            for stream in streams:
                await stream.accepted
            yield streams
        finally:
            for stream in streams:
                if not stream.accepted.cancel() and not stream.accepted.cancelled():
                    stream.accepted.exception()  # so that asyncio does not report it as unseen
            pairs = zip(ids, names, strict=True)
            self._drop([each for each, name in pairs if self._names.get(each) == name])

    def _send(self, *message: Any) -> None:
        self._sender.submit(self._channel.send, *message)

    def _drop(self, request_ids: list[str]) -> list[OutputStream]:
        """Returns the streams that had not ended."""
        names = map(self._names.pop, request_ids)
        streams = {name: self._dispatcher.streams.pop(name) for name in names}
        if unfinished := [name for name in streams if not streams[name].output.finished]:
            self._send("abort", unfinished)
        return [streams[name] for name in unfinished]

    def abort(self, request_ids: set[str]) -> None:
        for stream in self._drop(list(request_ids & self._names.keys())):
            stream.abort()

    async def get_metrics(self) -> list[Metric]:
        return list(await self.call("get_metrics"))

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        return bool(await self.call("reset_prefix_cache", reset_running_requests))

    async def profile(self, *, starts: bool) -> None:
        try:
            await self.call("control.start_profile" if starts else "control.stop_profile")
        except (RuntimeError, OSError) as error:  # a second start, say
            self.check_health()
            raise ValueError(str(error)) from None

    async def sleep(self, level: int, mode: str) -> None:
        check_sleep(self._args, level, mode)
        were_open = set(self._names.values())
        await self.call("control.sleep", level)
        if mode == "abort":
            self.abort({each for each, name in self._names.items() if name in were_open})

    async def wake_up(self, tags: Iterable[str] | None, *, reloads: bool = False) -> bool:
        return bool(await self.call("control.wake_up", tags, reloads))

    async def is_sleeping(self) -> bool:
        return bool(await self.call("control.is_sleeping"))

    async def call(self, method: str, *arguments: Any) -> Any:
        """Of the `TextEngine`, between two steps. If it raises, so does this."""
        call = calls.packed((method, *arguments), "The call")
        number, answer = next(self._serial), Future[calls.Outcome]()
        self._dispatcher.calls[number] = answer
        try:
            self.check_health()
            self._send("call", number, call)
            return (await asyncio.wrap_future(answer)).result("In the engine's process")
        finally:
            del self._dispatcher.calls[number]

    def check_health(self) -> None:
        if self.death.done():
            raise EngineDeadError(self.death.result())

    def shutdown(self) -> None:
        """Open requests raise `EngineDeadError`. Dropping the client does the same."""
        self._stop()


def _stop(channel: Channel, process: subprocess.Popen[bytes]) -> None:
    channel.close()
    child.reap([process])
