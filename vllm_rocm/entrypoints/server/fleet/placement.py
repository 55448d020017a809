"""Picks the replica for a prompt: one that has seen how it begins, unless that one is too busy."""

import itertools
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_SHORTEST_BEGINNING = 64  # bytes
_REMEMBERED_BEGINNINGS = 2**16  # for each replica: about a thousand long prompts
# A replica is too busy beyond this many times the idlest one's requests, and these few more.
_BUSY_FACTOR, _BUSY_MARGIN = 1.5, 4


@dataclass
class _ReplicaState:
    index: int
    open_requests: int = 0
    last_turn: int = -1
    seen: OrderedDict[int, None] = field(default_factory=OrderedDict)  # the stalest first

    def num_known(self, beginnings: list[int]) -> int:
        return sum(1 for _ in itertools.takewhile(self.seen.__contains__, beginnings))

    def remember(self, beginnings: list[int]) -> None:
        for each in reversed(beginnings):  # so that a prompt is forgotten from its end
            self.seen[each] = None
            self.seen.move_to_end(each)
        while len(self.seen) > _REMEMBERED_BEGINNINGS:
            self.seen.popitem(last=False)


class Placement:
    def __init__(self, replicas: int) -> None:
        self._records, self._turns = list(map(_ReplicaState, range(replicas))), itertools.count()

    @contextmanager
    def place(self, prompt: bytes | memoryview) -> Iterator[int]:
        """The replica's index. The request counts as its load until the block ends."""
        beginnings = list(_beginnings(prompt))
        lowest_load = min(each.open_requests for each in self._records)
        load_limit = lowest_load * _BUSY_FACTOR + _BUSY_MARGIN
        chosen = min(
            (each for each in self._records if each.open_requests <= load_limit),
            key=lambda each: (-each.num_known(beginnings), each.open_requests, each.last_turn),
        )
        chosen.remember(beginnings)
        chosen.last_turn = next(self._turns)
        chosen.open_requests += 1
        try:
            yield chosen.index
        finally:
            chosen.open_requests -= 1


def _beginnings(prompt: bytes | memoryview) -> Iterator[int]:
    """Checksums of ever longer ones. Each adds a sixteenth, so even a huge prompt has few."""
    checksum = start = 0
    while (end := start + max(_SHORTEST_BEGINNING, start // 16)) <= len(prompt):
        checksum, start = zlib.crc32(prompt[start:end], checksum), end
        yield checksum
