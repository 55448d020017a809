"""How KV travels between servers: the interface, and TCP, which every platform has."""

import json
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Protocol

from vllm_rocm.distributed.channel import Channel, authenticated
from vllm_rocm.kv_transfer_config import Address

Claim = Mapping[str, str]  # what a consumer asks for
_PIECE_BYTES, _TEXT_BYTES = 2**20, 4096
_SENDERS = 32


class TransferError(Exception):
    def __init__(self, outcome: str, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome  # as the metrics count it


class Transport(Protocol):
    """The consumer pulls into memory of its own, as an RDMA read would."""

    def listen(self, address: Address, grant: Callable[[Claim], memoryview]) -> Address:
        """Returns the address that it got. `grant` may raise TransferError."""

    def pull(self, peer: Address, claim: Claim, into: memoryview, deadline: float) -> None:
        """Fills all of it by that `time.monotonic`, or raises TransferError."""

    def close(self) -> None: ...


class TcpTransport:
    """Both ends prove that they know the secret. Nothing is pickled, and nothing is encrypted."""

    def __init__(self, secret: str, seconds: float) -> None:
        self._secret, self._seconds = secret.encode(), seconds
        self._listener: socket.socket | None = None

    def listen(self, address: Address, grant: Callable[[Claim], memoryview]) -> Address:
        try:
            family = socket.getaddrinfo(*address)[0][0]
            listener = self._listener = socket.create_server(address, family=family, backlog=1024)
        except OSError as error:
            raise OSError(f"Cannot listen for KV transfers on {address}: {error}") from None

        def accept() -> None:
            with ThreadPoolExecutor(_SENDERS) as senders:
                while self._listener is not None:
                    with suppress(OSError):
                        senders.submit(self._send, listener.accept()[0], grant)

        threading.Thread(target=accept, daemon=True).start()
        return Address(address.host, listener.getsockname()[1])

    def _send(self, end: socket.socket, grant: Callable[[Claim], memoryview]) -> None:
        if (channel := authenticated(end, self._secret, accepted=True)) is None:
            return
        with closing(channel), suppress(OSError, EOFError):
            channel.limit_waits(self._seconds)
            try:
                data = grant(json.loads(channel.receive_bytes(_TEXT_BYTES)))
            except TransferError as error:
                return _say(channel, {"outcome": error.outcome, "message": str(error)})
            _say(channel, {})
            for at in range(0, len(data), _PIECE_BYTES):
                channel.send_encoded(data[at : at + _PIECE_BYTES])

    def pull(self, peer: Address, claim: Claim, into: memoryview, deadline: float) -> None:
        def left() -> float:
            if (seconds := deadline - time.monotonic()) < 1e-3:
                raise TransferError("late", f"it took more than {self._seconds:g} s")
            return seconds

        try:
            end = socket.create_connection(peer, left())
            channel = authenticated(end, self._secret, accepted=False, seconds=left())
            if channel is None:
                raise ConnectionError("it closed the connection, or has another secret")
            with closing(channel):
                channel.limit_waits(left())
                _say(channel, claim)
                if refusal := json.loads(channel.receive_bytes(_TEXT_BYTES)):
                    raise TransferError(str(refusal["outcome"]), str(refusal["message"]))
                for at in range(0, len(into), _PIECE_BYTES):
                    channel.limit_waits(left())
                    into[at : at + _PIECE_BYTES] = channel.receive_bytes(_PIECE_BYTES)
        except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
            left()
            raise TransferError("failed", str(error) or "it closed the connection") from None

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            with closing(listener), suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def _say(channel: Channel, content: Mapping[str, str]) -> None:
    channel.send_encoded(json.dumps(dict(content)).encode())
