"""Starts replicas on this machine, and puts the router before them. If one of them ends, all do."""

import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, as_completed
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from random import Random

from vllm_rocm import envs
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.server.fleet.router import Ask, Replica, balanced, build_router
from vllm_rocm.entrypoints.server.listener import Backend, url_of
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.executor import child
from vllm_rocm.logger import configure, logger
from vllm_rocm.platforms import detect, host_memory

_STOP_SECONDS = 10  # a replica gives its engine 5
Changes = Mapping[str, str | None]  # to the environment


@contextmanager
def fleet(
    engines: Sequence[EngineArgs],
    start: Callable[[EngineArgs], Service],
    dispatch: Callable[[Sequence[Replica]], Ask] = balanced,
) -> Iterator[Backend]:
    """A replica for each of `engines`. `dispatch` decides which of them a request goes to."""
    configure(envs.read().logging_level)
    shares, death = gpu_shares(len(engines), engines[0].tensor_parallel_size), Future[str]()
    with ExitStack() as stack:
        children = [
            stack.enter_context(closing(_Child(index, partial(start, args), share, death)))
            for index, (args, share) in enumerate(zip(seeded_apart(engines), shares, strict=True))
        ]
        for started in as_completed(each.ready for each in children):
            if not started.result():
                raise RuntimeError(death.result())
        replicas = [each.replica for each in children]
        for index, replica in enumerate(replicas):
            logger.info("Replica %d has its metrics at %s/metrics", index, replica.url)
        yield Backend(build_router(replicas, dispatch(replicas), death), death)
        for each in children:
            each.channel.send("stop")
        child.reap([each.process for each in children], _STOP_SECONDS)


def seeded_apart(engines: Sequence[EngineArgs]) -> list[EngineArgs]:
    """Not seed + index, by which the fleets of seeds 1 and 2 would share most of theirs."""
    return [
        args  # its engine draws one
        if args.seed is None
        else replace(args, seed=Random(f"{args.seed}/{index}").getrandbits(63))
        for index, args in enumerate(engines)
    ]


def gpu_shares(servers: int, ranks: int) -> list[Changes]:
    """For each server, what leaves it its own GPUs and host memory. On a CPU, its threads."""
    if not (count := detect.gpu_count(envs.read())):
        threads = str(max(1, len(os.sched_getaffinity(0)) // servers))
        name = "OMP_NUM_THREADS"
        return [{name: envs.with_defaults({name: threads})[name]}] * servers
    if count < servers * ranks:
        raise ValueError(f"{servers} servers need {servers * ranks} GPUs, but {count} are visible")
    part = host_memory.allot(host_memory.read().spare, servers)
    starts = range(0, servers * ranks, ranks)
    return [{**detect.only_gpus(range(at, at + ranks)), **part} for at in starts]


class _Child:
    """The process of a replica. The first of them to fail says why in `death`."""

    def __init__(
        self, index: int, start: Callable[[], Service], changes: Changes, death: Future[str]
    ) -> None:
        # Held here too: if the replica dies, nobody else can take its port and receive prompts.
        self._listener = socket.socket(proto=socket.IPPROTO_TCP)
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen()
        self.replica = Replica(url_of(*self._listener.getsockname()), secrets.token_hex(32))
        with envs.changed(changes):
            self.process, self.channel = child.spawn_connected(
                "vllm_rocm.entrypoints.server.fleet.replica_process", self._listener.fileno()
            )
        self.ready = Future[bool]()
        self.channel.send(start, self.replica.key)
        threading.Thread(target=self._watch, args=(index, death), daemon=True).start()

    def _watch(self, index: int, death: Future[str]) -> None:
        while (message := self.channel.receive()) == (None,):
            self.ready.set_result(True)
        cause = message[0] if message else f"It ended with {child.reap([self.process])[0]}"
        with suppress(InvalidStateError):
            death.set_result(f"Replica {index}: {cause}")
        if not self.ready.done():
            self.ready.set_result(False)

    def close(self) -> None:
        self.channel.close()
        child.reap([self.process])
        self._listener.close()
