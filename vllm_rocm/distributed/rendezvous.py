"""How ranks find each other: through a table that the engine's process keeps for them."""

from dataclasses import dataclass
from typing import Any

from vllm_rocm.distributed.channel import Channel


@dataclass(frozen=True)
class Seat:
    """Where a rank runs."""

    rank: int
    size: int
    device: int  # among those that its process sees
    address: str = "127.0.0.1"  # at which other ranks reach it


class CollectiveError(RuntimeError):
    """The cause is most likely on another rank."""


class RendezvousTable:
    """The engine's side."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._waiting: dict[str, list[Channel]] = {}

    def serve(self, channel: Channel, verb: str, key: str, value: Any = None) -> None:
        if verb == "set":
            self._values[key] = value
        else:
            self._waiting.setdefault(key, []).append(channel)
        if key in self._values:
            for waiting in self._waiting.pop(key, []):
                waiting.send(self._values[key])


class Rendezvous:
    """A rank's side."""

    def __init__(self, channel: Channel, seat: Seat) -> None:
        self.seat, self._channel, self.turn = seat, channel, 0

    def set(self, key: str, value: Any) -> None:
        self._channel.send("table", "set", key, value)

    def get(self, key: str) -> Any:
        """Waits until it is set."""
        self._channel.send("table", "get", key)
        if (reply := self._channel.receive()) is None:
            raise CollectiveError("The engine's process is gone")
        return reply[0]

    def exchange(self, value: Any) -> list[Any]:
        turn, self.turn = self.turn, self.turn + 1
        self.set(f"exchange/{turn}/{self.seat.rank}", value)
        return [self.get(f"exchange/{turn}/{rank}") for rank in range(self.seat.size)]
