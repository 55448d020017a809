"""<tool_call>{"name": ..., "arguments": ...}</tool_call>, and the lists of Granite and Phi."""

from typing import ClassVar

from vllm_rocm.text.grammar_rules import Rules, spaced
from vllm_rocm.text.reply_parser import Reading
from vllm_rocm.text.syntaxes.calls import CallParser, Tools

_CLOSE, _PHI_CLOSE = "</tool_call>", "<|/tool_call|>"


class Hermes(CallParser):
    STARTS: ClassVar[tuple[str, ...]] = ("<tool_call>",)
    OPENERS: ClassVar[tuple[str, ...]] = STARTS
    MARKERS, QUOTES_NAMES = (*STARTS, _CLOSE), True

    def _calls(self) -> Reading[bool]:
        yield from self._take(*self.STARTS)
        if found := (yield from self._objects()):
            yield from self._take_after_blanks(_CLOSE, _PHI_CLOSE)
        return found

    @classmethod
    def grammar(cls, rules: Rules, tools: Tools) -> str:
        call = rules.json_calls(tools, "arguments")
        return rules.several(spaced(rules.text("<tool_call>"), call, rules.text(_CLOSE)))


class Granite(Hermes):
    STARTS = ("<|tool_call|>", "<tool_call>")
    OPENERS: ClassVar[tuple[str, ...]] = STARTS
    MARKERS = (*STARTS, _CLOSE, _PHI_CLOSE)

    @classmethod
    def grammar(cls, rules: Rules, tools: Tools) -> str:
        opener = " | ".join(map(rules.text, cls.STARTS))
        return spaced(f"({opener})", rules.listed(rules.json_calls(tools, "arguments")))


class Phi(Granite):
    STARTS, OPENERS = ("<|tool_call|>", "functools"), ("<|tool_call|>",)
