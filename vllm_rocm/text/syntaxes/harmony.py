"""gpt-oss writes messages. Each has a header, which makes it a thought, a call or the answer."""

import re

from vllm_rocm.text.grammar_rules import NAME, Rules, one_of
from vllm_rocm.text.reasoning import ThoughtTags
from vllm_rocm.text.reply_parser import Kind, Reading
from vllm_rocm.text.syntaxes.calls import CallParser, Tools

_START, _CHANNEL, _FORMAT, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_STARTS = (_START, _CHANNEL, " to=")
_RECIPIENT = re.compile(rf"\bto=({NAME.pattern})")
# The channel's name may have been cut between two tokens.
_HEADER_PARTS = re.compile(
    r"<\|start\|>(assistant)?|<\|channel\|>(analysis|comment(ary)?|final)?"
    rf"|<\|constrain\|>\w*| (json|code)\b| ?\bto(={NAME.pattern}|$)"
)


class Harmony(CallParser):
    OPENERS = (_CHANNEL,)
    MARKERS = (_START, _CHANNEL, _FORMAT, _MESSAGE, *_ENDS)

    def _read(self) -> Reading[None]:
        latest: Kind | None = None
        while (yield from self._peek()):
            kind = yield from self._header()
            if kind == latest and kind != "arguments":
                self._emit(kind, "\n")
            latest = kind
            if kind == "arguments" and (yield from self._sees(*_ENDS)):
                self._emit(kind, "{}")
            yield from self._copy_until(kind, *_ENDS, _START, _CHANNEL)
            yield from self._take(*_ENDS)
            self._held.clear()

    def _header(self) -> Reading[Kind]:
        """Holds what is no part of a header. Without one, the text is the answer."""
        if not (yield from self._take(*_HEADER_STARTS)) + (yield from self._sees(_MESSAGE)):
            return "content"
        yield from self._take_until(_MESSAGE, *_ENDS)
        header = "".join(self._held)
        has_body = yield from self._take(_MESSAGE)
        stray = _HEADER_PARTS.sub("", header)
        self._held[:] = [stray] if stray.strip() else []
        recipient = found[1] if (found := _RECIPIENT.search(header)) else ""
        name = recipient.removeprefix("functions.")
        # The tools that it was trained with, such as python, run nowhere.
        if has_body and name and self._tools and (name != recipient or name in self._tools):
            self._pass_on("content")
            self._emit("name", name)
            return "arguments"
        return "reasoning" if _CHANNEL + "analysis" in header else "content"

    @classmethod
    def grammar(cls, rules: Rules, tools: Tools) -> str:
        """One call, since the token that closes it ends the turn."""

        def call(name: str) -> str:
            to, channel = f" to=functions.{name}", _CHANNEL + "commentary"
            header = one_of(map(rules.text, (channel + to, to + channel)))
            as_json = one_of(map(rules.text, (f" {_FORMAT}json", f"{_FORMAT}json", " json")))
            return f"{header} {as_json}? {rules.text(_MESSAGE)} {rules.json_arguments(tools[name])}"

        return one_of(map(call, tools))


THOUGHT = ThoughtTags(
    open=f"{_CHANNEL}analysis{_MESSAGE}",
    close=f"{_ENDS[0]}{_START}assistant",
    markers=Harmony.MARKERS,
    answer=f"{_CHANNEL}final{_MESSAGE}",
)
