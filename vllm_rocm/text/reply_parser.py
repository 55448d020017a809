"""The base of the parsers that cut a reply, as it streams, into reasoning, content and calls.

Each is a generator that pauses when the text runs out. So what it finds cannot depend on how the
text was cut into pieces. It never goes back, so its time is linear.
"""

import functools
import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Literal, TypeVar

# A name begins a call. `unclosed` is the rest of a thought that never ended, from a call's marker.
# `string` is text within a string of the arguments, and goes out as a part of their JSON.
Kind = Literal["reasoning", "unclosed", "content", "name", "arguments", "string"]
Event = tuple[Kind, str]
Result = TypeVar("Result")
Reading = Generator[None, None, Result]
WHITESPACE = re.compile(r"[ \t\r\n]*")


class ReplyParser(ABC):
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._held: list[str] = []  # read, but neither passed on nor dropped
        self._events: list[Event] = []
        self._reading = self._read()

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last
        try:
            next(self._reading)
        except StopIteration:
            self._text = ""  # nothing reads the rest, and keeping it would copy it at every piece
        events, self._events = self._events, []
        joined: list[Event] = []
        for kind, run in itertools.groupby(events, lambda event: event[0]):
            texts = [text for _, text in run]
            joined += [(kind, each) for each in (texts if kind == "name" else ["".join(texts)])]
        return joined

    @abstractmethod
    def _read(self) -> Reading[None]: ...

    def _emit(self, kind: Kind, text: str) -> None:
        if kind == "string":
            kind, text = "arguments", json.dumps(text, ensure_ascii=False)[1:-1]
        if text:
            self._events.append((kind, text))

    def _pass_on(self, kind: Kind) -> None:
        self._emit(kind, "".join(self._held))
        self._held.clear()

    def _advance(self, count: int, emit_as: Kind | None = None) -> None:
        """Holds that many characters. With `emit_as`, they also go out at once."""
        if piece := self._text[self._at : self._at + count]:
            self._held.append(piece)
            self._at += count
            if emit_as:
                self._emit(emit_as, piece)

    def _peek(self, ahead: int = 0) -> Reading[str]:
        """Empty at the end of the reply."""
        while self._at + ahead >= len(self._text) and not self._ended:
            yield
        return self._text[self._at + ahead : self._at + ahead + 1]

    def _sees(self, *words: str, skipping: int = 0) -> Reading[str]:
        """The one that comes next, if any does. It waits only while one still could."""
        for word in filter(None, words):
            for ahead, letter in enumerate(word, skipping):
                if (yield from self._peek(ahead)) != letter:
                    break
            else:
                return word
        return ""

    def _take(self, *words: str) -> Reading[str]:
        self._advance(len(word := (yield from self._sees(*words))))
        return word

    def _take_after_blanks(self, *words: str) -> Reading[str]:
        yield from self._take_run(WHITESPACE)
        return (yield from self._take(*words))

    def _take_run(self, letters: re.Pattern[str], emit_as: Kind | None = None) -> Reading[str]:
        """`letters` matches any number of characters of one class."""
        start = len(self._held)
        while True:
            run = letters.match(self._text, self._at)
            self._advance(run.end() - self._at if run else 0, emit_as)
            if self._at < len(self._text) or self._ended:
                return "".join(self._held[start:])
            yield

    def _take_until(self, *markers: str, emit_as: Kind | None = None) -> Reading[str]:
        """Stops before the first marker and returns it, or else takes all the rest."""
        while True:
            yield from self._take_run(_all_but_the_starts_of(markers), emit_as)
            if (marker := (yield from self._sees(*markers))) or not (yield from self._peek()):
                return marker
            self._advance(1, emit_as)

    def _text_until(self, *markers: str, emit_as: Kind | None = None) -> Reading[str]:
        start = len(self._held)
        yield from self._take_until(*markers, emit_as=emit_as)
        return "".join(self._held[start:])

    def _copy_until(self, kind: Kind, *markers: str) -> Reading[str]:
        """Passes on what is held, and all before the first marker."""
        self._pass_on(kind)
        marker = yield from self._take_until(*markers, emit_as=kind)
        self._held.clear()
        return marker


@functools.cache
def _all_but_the_starts_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    starts = re.escape("".join(marker[0] for marker in markers))
    return re.compile(f"[^{starts}]*" if starts else ".*", re.DOTALL)


class WordFilter(ReplyParser):
    """Copies text of one kind, less these words."""

    def __init__(self, kind: Kind, words: tuple[str, ...]) -> None:
        super().__init__()
        self.kind, self._words = kind, words

    def _read(self) -> Reading[None]:
        while word := (yield from self._copy_until(self.kind, *self._words)):
            self._at += len(word)
