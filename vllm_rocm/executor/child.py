"""Processes of our own, which never outlive their parent."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vllm_rocm import envs
from vllm_rocm.distributed.channel import Channel
from vllm_rocm.logger import logger

_EXIT_SECONDS = 5
# With the parent's import path, and none of its main module, which then needs no guard. Signals to
# the whole group are for the parent, which decides when requests are done.
_PROGRAM = """import signal, sys
for number in (signal.SIGINT, signal.SIGTERM): signal.signal(number, signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from {module} import main; main(*{descriptors})"""


def spawn(
    module: str, descriptors: Sequence[int], defaults: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Runs the module's `main` on the descriptors, with these defaults for its environment."""
    program = _PROGRAM.format(module=module, descriptors=list(descriptors))
    return subprocess.Popen(
        [sys.executable, "-c", program, *map(os.fspath, sys.path)],
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        env=envs.with_defaults(defaults or {}),
    )


def spawn_connected(module: str, *descriptors: int) -> tuple[subprocess.Popen[bytes], Channel]:
    """Its `main` gets the other end of the channel, and then the descriptors."""
    ours, theirs = socket.socketpair()
    with theirs:
        return spawn(module, [theirs.fileno(), *descriptors]), Channel(ours)


def listen_until_closed(channel: Channel, handle: Callable[[tuple[Any, ...]], None]) -> None:
    """In a child, on a thread. The process ends when the channel closes, whatever it is doing."""

    def listen() -> None:
        try:
            for message in channel.messages():
                handle(message)
        except Exception:
            logger.exception("A message from the parent process could not be read")
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()


def reap(processes: Sequence[subprocess.Popen[bytes]], grace: float = _EXIT_SECONDS) -> list[str]:
    """Waits a little, kills what is left, and says how each one ended."""
    for process in processes:
        try:
            process.wait(grace)
        except subprocess.TimeoutExpired:
            process.kill()
            grace = 0
    return [ending_of(process.wait()) for process in processes]


def ending_of(status: int) -> str:
    return f"status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"
