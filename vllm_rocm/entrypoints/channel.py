"""Messages between a process and the engine that it started.

They go over a socket pair, which has no address, so nothing else can reach it or send a pickle.
"""

import pickle
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self._socket, self._sending = end, threading.Lock()

    def send(self, *message: Any) -> None:
        """From any thread. If the other side is gone, the end of `messages` says so."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending, suppress(OSError):
            self._socket.sendall(data)

    def messages(self) -> Iterator[tuple[Any, ...]]:
        with self._socket.makefile("rb") as stream:
            while True:
                try:
                    yield pickle.load(stream)
                except (EOFError, OSError, pickle.UnpicklingError):
                    return

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
