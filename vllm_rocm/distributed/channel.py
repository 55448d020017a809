"""Messages between a process and one that it started.

They are pickles, so nobody else may send one. A socket pair has no address at all, and over TCP
both ends first prove that they know a secret.
"""

import pickle
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

_HANDSHAKE_SECONDS = 5


def encoded(*message: Any) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


class Channel:
    def __init__(self, end: socket.socket | int) -> None:
        """It takes over the socket, or the descriptor of one."""
        self._connection = Connection(end if isinstance(end, int) else end.detach())
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._connection.fileno()

    def limit_waits(self, seconds: float) -> None:
        """A read or write that makes no progress for so long fails. 0: no limit."""
        limit = struct.pack("ll", *map(int, divmod(seconds * 10**6, 10**6)))
        with self._socket() as end:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                end.setsockopt(socket.SOL_SOCKET, option, limit)

    def send(self, *message: Any) -> None:
        """From any thread. If the other side is gone, the next `receive` says so."""
        data = encoded(*message)
        with suppress(OSError):
            self.send_encoded(data)

    def send_encoded(self, data: bytes | memoryview) -> None:
        with self._sending:
            self._connection.send_bytes(data)

    def receive(self) -> tuple[Any, ...] | None:
        """None if the other side is gone."""
        try:
            data = self._connection.recv_bytes()
        except (EOFError, OSError):
            return None
        message: tuple[Any, ...] = pickle.loads(data)
        return message

    def receive_bytes(self, max_bytes: int) -> bytes:
        """For a peer that is trusted with data, but not with code. Raises OSError or EOFError."""
        return self._connection.recv_bytes(max_bytes)

    def shares_secret(self, secret: bytes, *, accepted: bool) -> bool:
        """Each end challenges the other. The one that accepted the connection begins."""
        turns = [deliver_challenge, answer_challenge]
        try:
            for turn in turns if accepted else reversed(turns):
                turn(self._connection, secret)
        except (AuthenticationError, AssertionError, EOFError, OSError):
            return False
        return True

    def messages(self) -> Iterator[tuple[Any, ...]]:
        return iter(self.receive, None)

    def close(self) -> None:
        """Wakes whoever waits on either end. The descriptor stays until nobody holds this."""
        with suppress(OSError), self._socket() as end:
            end.shutdown(socket.SHUT_RDWR)

    def _socket(self) -> socket.socket:
        return socket.socket(fileno=socket.dup(self.fileno()))


def authenticated(
    end: socket.socket, secret: bytes, *, accepted: bool, seconds: float = _HANDSHAKE_SECONDS
) -> Channel | None:
    """None if the other end of this TCP connection does not know the secret."""
    end.setblocking(True)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    channel = Channel(end)
    channel.limit_waits(seconds)
    if not channel.shares_secret(secret, accepted=accepted):
        channel.close()
        return None
    channel.limit_waits(0)
    return channel
