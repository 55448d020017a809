"""The base of every syntax: it finds calls in a reply as it streams, and has a grammar for them.

Arguments that a model writes as JSON are passed on as they are.
"""

import json
import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from vllm_rocm.text.grammar_rules import Rules
from vllm_rocm.text.reply_parser import WHITESPACE, Kind, Reading, ReplyParser

Tools = Mapping[str, Any]  # the schemas of their arguments, by name
_BEFORE_A_KEY, _BEFORE_A_VALUE = re.compile(r"[\s,]*"), re.compile(r"[\s:]*")
_BETWEEN_CALLS, _AFTER_CALLS = re.compile(r"[\s,;]*"), re.compile(r"[\s\]]*")
_IN_A_STRING, _BETWEEN_STRINGS = re.compile(r'[^"\\]*'), re.compile(r'[^"\[\]{}]*')
_BARE_VALUE = re.compile(r"[^,\]}]*")


class CallParser(ReplyParser):
    """What is not a call stays content, up to the point at which a call's name has gone out."""

    STARTS: ClassVar[tuple[str, ...]] = ()  # how a call can begin
    OPENERS: ClassVar[tuple[str, ...]] = ()  # those that can end a thought
    ALSO_PROSE: ClassVar[tuple[str, ...]] = ()  # those that may begin an answer too
    MARKERS: ClassVar[tuple[str, ...]] = ()  # what a tokenizer may hold as special tokens
    QUOTES_NAMES: ClassVar[bool] = False  # and so a tool may have any

    def __init__(self, tools: Tools, *, amid_prose: bool = True) -> None:
        """Without `amid_prose`, a reply that does not begin with a call has none."""
        super().__init__()
        self._tools, self._amid_prose = tools, amid_prose
        self._after_prose = False

    @classmethod
    @abstractmethod
    def grammar(cls, rules: Rules, tools: Tools) -> str:
        """Of a reply that is nothing but calls."""

    def _read(self) -> Reading[None]:
        yield from self._take_run(WHITESPACE)
        while True:
            if (start := (yield from self._sees(*self.STARTS))) and (yield from self._calls()):
                yield from self._take_run(WHITESPACE)
                self._held.clear()
                continue
            if start and start not in self.ALSO_PROSE and not self._amid_prose:
                return  # a grammar enforces a call here, so it was cut short
            self._after_prose = True
            later_starts = self.STARTS if self._amid_prose else ()
            if not (yield from self._copy_until("content", *later_starts)):
                return

    def _calls(self) -> Reading[bool]:
        """Takes one of `STARTS`, and returns whether calls followed."""
        return (yield from self._objects())

    def _objects(self, *, marked: bool = True) -> Reading[bool]:
        """One after another, or a list of them."""
        found = False
        yield from self._take_run(WHITESPACE)
        listed = yield from self._take("[")
        yield from self._take_run(WHITESPACE)
        while (yield from self._take("{")):
            if not (yield from self._members(marked=marked)):
                if found and self._amid_prose:
                    self._pass_on("content")
                return found
            found = True
            yield from self._take_run(_BETWEEN_CALLS)
            self._held.clear()
        if listed and found:
            yield from self._take_run(_AFTER_CALLS)
        return found

    def _members(self, *, marked: bool, wrapped: bool = False) -> Reading[bool]:
        """Of an object that has opened. Unless a marker came before it, it may be just JSON."""
        start, name, arguments, has_other_keys = len(self._held) - 1, None, None, False
        # Unmarked JSON amid prose is a call only if it names one of the tools, and says no more.
        is_stray = not marked and (self._after_prose or not self._amid_prose)
        while key := (yield from self._key()):
            if key == "function" and not (name or wrapped) and (yield from self._take("{")):
                if called := (yield from self._members(marked=marked, wrapped=True)):
                    while (yield from self._key()):
                        yield from self._value()
                    yield from self._take("}")
                return called
            if key in ("name", "function") and name is None:
                name = _string((yield from self._value()))
                if not name or (is_stray and name not in self._tools):
                    return False
                if marked or arguments is not None:
                    self._emit("name", name)
                    self._emit("arguments", arguments or "")
            elif key in ("arguments", "parameters") and arguments is None:
                if is_stray and has_other_keys:
                    return False
                if name is not None and not marked:
                    self._emit("name", name)
                arguments = yield from self._arguments("arguments" if name else None)
            else:
                has_other_keys |= key not in ("id", "type")
                yield from self._value()
        if name is None or (arguments is None and not marked):
            return False
        # {} would run a tool without the arguments that the model meant to give, or had begun to.
        if (yield from self._take("}")) and arguments is None:
            self._emit("arguments", "".join(self._held[start:]) if has_other_keys else "{}")
        return True

    def _key(self) -> Reading[str | None]:
        yield from self._take_run(_BEFORE_A_KEY)
        if (yield from self._peek()) != '"':
            return None
        key = yield from self._value()
        yield from self._take_run(_BEFORE_A_VALUE)
        return _string(key) or key

    def _arguments(self, emit_as: Kind | None) -> Reading[str]:
        if (yield from self._peek()) == "{":
            return (yield from self._value(emit_as))
        text = yield from self._value()
        if text.strip() in ("null", '""'):
            text = "{}"
        text = _string(text) or text  # some models quote them
        if emit_as:
            self._emit(emit_as, text)
        return text

    def _value(self, emit_as: Kind | None = None) -> Reading[str]:
        """The text of one JSON value, or as much of it as there is."""
        if (yield from self._peek()) not in ('"', "{", "["):
            return (yield from self._take_run(_BARE_VALUE, emit_as))
        start, depth, in_string = len(self._held), 0, False
        while letter := (yield from self._peek()):
            self._advance(1, emit_as)
            if letter == "\\" and (yield from self._peek()):
                self._advance(1, emit_as)
            in_string ^= letter == '"'
            depth += (letter in "{[") - (letter in "}]")
            if not (depth or in_string):
                break
            yield from self._take_run(_IN_A_STRING if in_string else _BETWEEN_STRINGS, emit_as)
        return "".join(self._held[start:])

    def _bare_call(self, name: str) -> Reading[bool]:
        """Its name stands outside the JSON, which is the arguments alone."""
        yield from self._take_run(WHITESPACE)
        if not name or (yield from self._peek()) != "{":
            return False
        self._emit("name", name)
        yield from self._value("arguments")
        return True


def _string(text: str) -> str | None:
    try:
        value = json.loads(text) if text.startswith('"') else None
    except ValueError:
        return None
    return value if isinstance(value, str) else None
