"""Finds tool calls in a reply as it streams. Arguments are passed on as the model wrote them."""

import json
import re

from vllm_rocm.text.reply_parser import WHITESPACE, Reading, ReplyParser

_NAME_LETTER = re.compile(r"[\w.-]")


class _JsonCalls(ReplyParser):
    """What is not a call stays content, up to the point at which a call's name has gone out."""

    def _calls(self, separators: str) -> Reading[bool]:
        """One object after another. Returns whether there was one."""
        found = False
        while True:
            before = self._at
            yield from self._skip(WHITESPACE + separators)
            after_separators = self._at
            if not (yield from self._call()):
                self._at = after_separators if found else before
                return found
            found = True

    def _call(self) -> Reading[bool]:
        start, name, arguments, has_more = self._at, None, None, False
        opened = yield from self._take("{")
        while opened:
            yield from self._skip(WHITESPACE + ",")
            if (yield from self._peek()) != '"':
                break
            key = _string((yield from self._value()))
            yield from self._skip(WHITESPACE + ":")
            if key == "name" and name is None:
                if not (name := _string((yield from self._value()))):
                    return False
                if self._is_sure_at_the_name or arguments is not None:
                    self._emit("name", name)
                    self._emit("arguments", arguments or "")
            elif key in ("arguments", "parameters") and arguments is None:
                if name is not None and not self._is_sure_at_the_name:
                    self._emit("name", name)
                arguments = yield from self._arguments(streams=name is not None)
            else:
                has_more |= key not in ("id", "type")
                yield from self._value()
        if name is None or (arguments is None and not self._is_sure_at_the_name):
            return False
        # {} would run a tool without the arguments that the model meant to give, or had begun to.
        if (yield from self._take("}")) and arguments is None:
            self._emit("arguments", self._text[start : self._at] if has_more else "{}")
        return True

    _is_sure_at_the_name = True  # that this is a call, since a marker came before it

    def _arguments(self, *, streams: bool) -> Reading[str]:
        if (yield from self._peek()) == "{":
            return (yield from self._value(streams=streams))
        text = yield from self._value()
        if text.strip() in ("null", '""'):
            text = "{}"
        text = _string(text) or text  # some models quote them
        if streams:
            self._emit("arguments", text)
        return text

    def _value(self, *, streams: bool = False) -> Reading[str]:
        """The text of one JSON value, or as much of it as there is."""
        start, depth, in_string, escaped = self._at, 0, False, False
        while letter := (yield from self._peek()):
            if not (depth or in_string) and letter in ",}]":
                break
            self._at += 1
            if streams:
                self._emit("arguments", letter)
            if escaped or (in_string and letter == "\\"):
                escaped = not escaped
                continue
            in_string ^= letter == '"'
            if not in_string:
                depth += (letter in "{[") - (letter in "}]")
                if not depth and letter in '"}]':
                    break
        return self._text[start : self._at]


def _string(text: str) -> str | None:
    try:
        value = json.loads(text) if text.startswith('"') else None
    except ValueError:
        return None
    return value if isinstance(value, str) else None


class Hermes(_JsonCalls):
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>"""

    def _read(self) -> Reading[None]:
        while (yield from self._copy_until("<tool_call>", "content")):
            if (yield from self._calls("")):
                yield from self._take("</tool_call>")
                yield from self._skip(WHITESPACE)
            else:
                self._emit("content", "<tool_call>")


class Llama3Json(_JsonCalls):
    """The reply is {"name": ..., "parameters": ...}, or several with semicolons between."""

    _is_sure_at_the_name = False  # an answer in JSON may have a name too

    def _read(self) -> Reading[None]:
        yield from self._skip(WHITESPACE)
        yield from self._take("<|python_tag|>")
        if not (yield from self._calls(";,")):
            self._at = 0
        yield from self._copy_until(None, "content")


class Mistral(_JsonCalls):
    """[TOOL_CALLS] and a list of calls or, in later models, name[ARGS]{...} for each."""

    def _read(self) -> Reading[None]:
        while (yield from self._copy_until("[TOOL_CALLS]", "content")):
            if (yield from self._calls("[,")):
                yield from self._skip(WHITESPACE + "]")
            elif not (yield from self._bare_call()):
                self._emit("content", "[TOOL_CALLS]")

    def _bare_call(self) -> Reading[bool]:
        start = self._at
        while _NAME_LETTER.match((yield from self._peek())):
            self._at += 1
        name = self._text[start : self._at]
        yield from self._take("[ARGS]")
        if not name or (yield from self._peek()) != "{":
            self._at = start
            return False
        self._emit("name", name)
        yield from self._value(streams=True)
        return True


class RequiredCalls(_JsonCalls):
    """The list of calls that a grammar enforces."""

    def _read(self) -> Reading[None]:
        yield from self._calls("[,")


class NamedCall(ReplyParser):
    """The whole reply is the arguments, as a grammar enforces."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._emit("name", name)

    def _read(self) -> Reading[None]:
        yield from self._copy_until(None, "arguments")


TOOL_PARSERS: dict[str, type[ReplyParser]] = {
    "hermes": Hermes,
    "llama3_json": Llama3Json,
    "mistral": Mistral,
}
