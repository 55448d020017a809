"""The process behind an `EngineClient`. It ends when its channel closes, whatever it is doing."""

import gc
import itertools
import os
import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Any

from vllm_rocm.distributed.channel import Channel
from vllm_rocm.engine.dispatcher import EngineFacts
from vllm_rocm.engine.order import Order
from vllm_rocm.engine.text_engine import PreparedRequest, TextEngine
from vllm_rocm.executor import child
from vllm_rocm.executor.calls import Outcome
from vllm_rocm.logger import logger
from vllm_rocm.outputs import RequestOutput
from vllm_rocm.text import grammar_trial
from vllm_rocm.worker_state import NotReadyError

_THREADS_A_POOL = 4
_INTAKE_SECONDS = 0.02  # between two steps, so that a burst of requests stalls no stream
_HEALTH_SECONDS = 1


class EngineLoop:
    """Sends ("news", accepted or refused requests, outputs) and ("answer", call, result)."""

    def __init__(self, engine: TextEngine, channel: Channel, inbox: SimpleQueue[Any]) -> None:
        self._engine, self._channel, self._inbox = engine, channel, inbox
        # Threads for slow checks, and for each server that KV is pulled from: one may hang.
        self._checkers = ThreadPoolExecutor(_THREADS_A_POOL)
        peers = engine.exchange.peers if engine.exchange else ()
        self._pullers = {peer: ThreadPoolExecutor(_THREADS_A_POOL) for peer in peers}
        self._being_checked: dict[str, Future[Any]] = {}
        self._held: dict[str, PreparedRequest] = {}  # checked, and not yet taken in
        self._verdicts: list[tuple[str, ValueError | None]] = []  # unsent; None accepts a request

    def run(self) -> None:
        engine, env, steps = self._engine, self._engine.config.env, 0
        while True:
            busy = self._has_work()
            deadline = time.monotonic() + _INTAKE_SECONDS
            is_idle = not (busy or self._held)  # then it waits for a command
            for _ in range(max(self._inbox.qsize(), 1 if is_idle else 0)):
                self._run_command(*self._next_command())
                if busy and time.monotonic() > deadline:
                    break
            steps += 1
            enough_are_held = len(self._held) >= env.accumulated_requests
            if not busy or enough_are_held or steps >= env.steps_between_polls:
                for name in list(self._held):
                    engine.submit(self._held.pop(name))
                steps = 0
            self._send([])  # a stream's headers need not wait for a step
            if self._has_work():
                try:
                    self._send(engine.step())
                except NotReadyError as error:  # new weights left no memory for the graphs
                    logger.error("%s", error)

    def _has_work(self) -> bool:
        """Requests wait while the engine sleeps, and until its weights are back."""
        return self._engine.has_unfinished_requests() and self._engine.control.can_step()

    def _run_command(self, command: str, *arguments: Any) -> None:
        getattr(self, f"_on_{command}")(*arguments)

    def _next_command(self) -> Any:
        while True:
            try:
                return self._inbox.get(timeout=_HEALTH_SECONDS)
            except Empty:
                self._engine.executor.check_health()

    def _send(self, outputs: list[RequestOutput]) -> None:
        if outputs or self._verdicts:
            self._channel.send("news", self._verdicts, list(map(_packed, outputs)))
            self._verdicts = []

    def _on_add(self, names: list[str], packed: bytes, is_slow: bool) -> None:
        def prepare() -> list[PreparedRequest]:
            grammar_trial.is_wanted.set(lambda: not is_slow or names[0] in self._being_checked)
            order: Order = pickle.loads(packed)[0]
            engine, seeds = self._engine, order.seeds or [None for _ in names]
            settings = engine.builder.settings(
                order.params, order.form, order.lora, packs_scores=True
            )
            order.prompts.reverse()  # each is let go once the engine has its own copy
            return [
                engine.prepare(
                    name, order.prompts.pop(), settings, order.arrival, order.priority, seed
                )
                for name, seed in zip(names, seeds, strict=True)
            ]

        if refusal := self._engine.control.refusal():
            self._verdicts += zip(names, itertools.repeat(ValueError(refusal)))
        elif is_slow:
            self._hand_to(self._checkers, names, prepare)
        else:
            self._hold(names, prepare)

    def _hand_to(
        self,
        threads: ThreadPoolExecutor,
        names: list[str],
        work: Callable[[], list[PreparedRequest]],
    ) -> None:
        self._being_checked |= dict.fromkeys(names, Future())  # before the thread can look
        self._being_checked |= dict.fromkeys(names, future := threads.submit(work))
        future.add_done_callback(lambda done: self._inbox.put(("checked", names, done)))

    def _on_checked(self, names: list[str], done: Future[Any]) -> None:
        if wanted := [name for name in names if self._being_checked.pop(name, None)]:
            self._hold(wanted, done.result)

    def _hold(self, names: list[str], prepare: Callable[[], list[PreparedRequest]]) -> None:
        try:
            found = {each.request.request_id: each for each in prepare()}
        except Exception as error:  # whatever is wrong with one request must not end the others
            self._verdicts += zip(names, itertools.repeat(ValueError(str(error))))
            return
        for name in names:
            if (source := found[name].kv_source) is not None:
                threads = self._pullers.get(source, self._checkers)  # no peer: it fails at once
                self._hand_to(threads, [name], partial(_with_kv, found[name]))
            else:
                self._held[name] = found[name]
                self._verdicts.append((name, None))

    def _on_abort(self, names: list[str]) -> None:
        """The prompts of one order are aborted together."""
        for name in names:
            if work := self._being_checked.pop(name, None):
                work.cancel()
            self._held.pop(name, None)
        self._engine.abort(names)

    def _on_call(self, number: int, call: bytes) -> None:
        def run(method: str, *arguments: Any) -> Any:
            return attrgetter(method)(self._engine)(*arguments)

        self._channel.send("answer", number, Outcome.of(run, call))


def _with_kv(prepared: PreparedRequest) -> list[PreparedRequest]:
    return [prepared.with_kv()]


def _packed(output: RequestOutput) -> tuple[Any, ...]:
    """Tuples pickle several times as fast, and the other side knows the prompt."""
    completions = [tuple(vars(each).values()) for each in output.outputs]
    metrics = output.metrics if output.finished else None
    extras = (output.num_cached_tokens, output.kv_transfer_params)
    return output.request_id, output.prompt_logprobs, completions, metrics, extras


def main(descriptor: int) -> None:
    channel, inbox = Channel(descriptor), SimpleQueue[Any]()
    child.listen_until_closed(channel, inbox.put)
    try:
        engine = TextEngine(*inbox.get())
        model, limits = engine.config.model, engine.config.scheduler
        with suppress(Exception):  # a request that needs a grammar is told what went wrong
            engine.builder.grammars.vocabulary_and_threads()  # later it would hold up the steps
        gc.freeze()  # a full collection would walk all of torch, and idle the GPU meanwhile
        facts = EngineFacts(
            max_model_len=model.max_model_len,
            max_num_seqs=limits.max_num_seqs,
            sampling_defaults=dict(model.sampling_defaults),
            vision=engine.builder.image_prompts.vision,
            pooling=model.pooling,
        )
        channel.send("ready", facts)
    except (ValueError, OSError, RuntimeError) as error:
        channel.send("failed", str(error))
        return
    try:
        EngineLoop(engine, channel, inbox).run()
    except Exception as error:
        logger.exception("The engine failed")
        channel.send("died", str(error).partition("\n")[0])
        os._exit(1)  # without waiting for a grammar that is compiling
