"""JSON lists that are too long to encode in one call, which no other thread could interrupt.

They are encoded in slices, once. The choices that repeat one then share its text.
"""

import itertools
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vllm_rocm.entrypoints.server.protocols.wire import dumps

Pieces = list[str]  # of JSON text, which is ASCII
_SLICE_ITEMS = 256
_PLACEHOLDER = secrets.token_hex(16)  # no caller can know it


@dataclass(frozen=True)
class LongList:
    members: list[Pieces]  # each holds one item or more, with no brackets around them

    @staticmethod
    def of(items: Iterable[Any]) -> "LongList":
        rest, members = iter(items), []
        while some := list(itertools.islice(rest, _SLICE_ITEMS)):
            members.append([dumps(some)[1:-1]])
        return LongList(members)

    def __add__(self, other: "LongList") -> "LongList":
        return LongList(self.members + other.members)


def pieces_of(content: Any) -> Pieces:
    """Like `dumps`, for content that may hold a `LongList` anywhere."""
    lists: list[LongList] = []

    def placeholder(found: LongList) -> str:
        lists.append(found)
        return _PLACEHOLDER

    first, *others = dumps(content, placeholder).split(f'"{_PLACEHOLDER}"')
    pieces = [first]
    for each, following in zip(lists, others, strict=True):
        pieces.append("[")
        for at, member in enumerate(each.members):
            pieces += [",", *member] if at else member
        pieces += ["]", following]
    return pieces
