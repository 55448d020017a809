"""The base of the parsers that cut a reply, as it streams, into reasoning, content and calls.

Each is a generator that reads a character at a time and pauses when there is none. So what it
finds cannot depend on how the text was cut into pieces.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Literal, TypeVar

Kind = Literal["reasoning", "content", "name", "arguments"]  # a name begins a call
Event = tuple[Kind, str]
Result = TypeVar("Result")
Reading = Generator[None, None, Result]
WHITESPACE = " \t\r\n"


class ReplyParser(ABC):
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._events: list[Event] = []
        self._reading = self._read()

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        self._text += text
        self._ended = last
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    @abstractmethod
    def _read(self) -> Reading[None]: ...

    def _emit(self, kind: Kind, text: str) -> None:
        if self._events and self._events[-1][0] == kind != "name":
            self._events[-1] = (kind, self._events[-1][1] + text)
        elif text:
            self._events.append((kind, text))

    def _peek(self, ahead: int = 0) -> Reading[str]:
        """Empty at the end of the reply."""
        while self._at + ahead >= len(self._text) and not self._ended:
            yield
        return self._text[self._at + ahead : self._at + ahead + 1]

    def _take(self, word: str) -> Reading[bool]:
        """Passes over the word if it comes next. It waits only while it still could."""
        for ahead, letter in enumerate(word):
            if (yield from self._peek(ahead)) != letter:
                return False
        self._at += len(word)
        return True

    def _skip(self, letters: str) -> Reading[None]:
        while (letter := (yield from self._peek())) and letter in letters:
            self._at += 1

    def _copy_until(self, marker: str | None, kind: Kind) -> Reading[bool]:
        """Returns whether the marker came. With None, it copies all the rest."""
        while marker is None or not (yield from self._take(marker)):
            if not (letter := (yield from self._peek())):
                return False
            self._emit(kind, letter)
            self._at += 1
        return True


class ReasoningParser(ReplyParser):
    """For models that think between <think> and </think> before they answer."""

    NAMES = ("deepseek_r1", "qwen3")

    def __init__(self, name: str, prompt: str, begun: str | None = None) -> None:
        """`begun` is the text of the message that the reply continues."""
        super().__init__()
        # A template may have opened the tag, or closed it. R1 thinks if it has done neither.
        ending, thinks = prompt.rstrip(), name == "deepseek_r1"
        self._inside = ending.endswith("<think>") or (thinks and not ending.endswith("</think>"))
        self._mid_thought = False
        if begun:
            self._inside = self._mid_thought = begun.rfind("<think>") > begun.rfind("</think>")

    def _read(self) -> Reading[None]:
        leading = "" if self._mid_thought else WHITESPACE
        yield from self._skip(leading)
        if (yield from self._take("<think>")) or self._inside:
            yield from self._skip(leading)
            yield from self._copy_until("</think>", "reasoning")
            yield from self._skip(WHITESPACE)
        else:
            self._at = 0
        yield from self._copy_until(None, "content")
