"""Servers behind vllm-router, on one machine. If one of them ends, all do."""

import ctypes
import ipaddress
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from importlib.util import find_spec
from types import TracebackType

from vllm_rocm import envs
from vllm_rocm.entrypoints.openai.serving import bound, url_of
from vllm_rocm.executor import child
from vllm_rocm.logger import logger
from vllm_rocm.platforms import detect

_SET_PARENT_DEATH_SIGNAL = 1
_POLL_SECONDS = 0.1
Changes = Mapping[str, str | None]  # to the environment


def gpu_shares(servers: int, ranks: int) -> list[Changes]:
    """For each server, what leaves it only its own GPUs. On a CPU, its share of the threads."""
    if not (count := detect.gpu_count(envs.read())):
        threads = str(max(1, len(os.sched_getaffinity(0)) // servers))
        name = "OMP_NUM_THREADS"
        return [{name: envs.with_defaults({name: threads})[name]}] * servers
    if count < servers * ranks:
        raise ValueError(f"{servers} servers need {servers * ranks} GPUs, but {count} are visible")
    return [detect.only_gpus(range(at, at + ranks)) for at in range(0, servers * ranks, ranks)]


def free_port() -> int:
    """On loopback, for a program that cannot take port 0."""
    with closing(bound("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_loopback(host: str) -> bool:
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in socket.getaddrinfo(host, 0))


class Fleet:
    def __init__(self, host: str, port: int, grace: float) -> None:
        """The router will listen there. After a signal, servers get `grace` seconds."""
        if find_spec("vllm_router") is None:
            raise ValueError("Several servers need the router: pip install vllm-router")
        self._front = bound(host, port)  # holds the port while the models load
        self._address, self._grace = (host, self._front.getsockname()[1]), grace
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._waiting_for: list[tuple[str, int]] = []
        self._stopping = False

    def __enter__(self) -> "Fleet":
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._front.close()
        for process in self._processes.values():
            process.terminate()
        child.reap(list(self._processes.values()), self._grace + 5)

    def add_server(self, words: Sequence[str], changes: Changes) -> str:
        """`words` follow `vllm-rocm`. Returns its URL, which is on loopback."""
        with closing(bound("127.0.0.1", 0)) as listener:
            self._waiting_for.append(address := listener.getsockname())
            name, descriptor = f"server at {url_of(*address)}", listener.fileno()
            with envs.changed(changes):
                self._start(name, ["vllm_rocm", *words, f"--listen-fd={descriptor}"], [descriptor])
        return url_of(*address)

    def route(self, flags: Sequence[str]) -> None:
        """Until a signal comes."""
        self._watch(self._waiting_for)
        if self._stopping:
            return
        self._front.close()
        (host, port), metrics = self._address, free_port()
        own = f"--host {host} --port {port} --prometheus-port {metrics} --log-level warning"
        own += " --worker-startup-check-interval 1"
        self._start("router", ["vllm_router.launch_router", *own.split(), *flags], [])
        self._watch([self._address])
        logger.info("The router listens on %s and has metrics on %d", url_of(host, port), metrics)
        if not is_loopback(host):
            logger.warning("Anybody who reaches the router can add servers to it, and remove them")
        self._watch(None)

    def _start(self, name: str, words: Sequence[str], descriptors: Sequence[int]) -> None:
        prctl = ctypes.CDLL(None).prctl
        self._processes[name] = subprocess.Popen(
            [sys.executable, "-m", *words],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,  # a second Ctrl-C would make a server drop its requests
            preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL),
        )

    def _watch(self, addresses: list[tuple[str, int]] | None) -> None:
        """Until they all take connections."""
        while not self._stopping and addresses != []:
            for name, process in self._processes.items():
                if process.poll() is not None:
                    raise RuntimeError(f"The {name} ended with {child.reap([process])[0]}")
            if addresses:
                with suppress(OSError), socket.create_connection(addresses[-1], 1):
                    addresses.pop()
            time.sleep(_POLL_SECONDS)
