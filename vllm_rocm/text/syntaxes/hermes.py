"""<tool_call>{"name": ..., "arguments": ...}</tool_call>, and the same between other markers."""

from typing import ClassVar

from vllm_rocm.text.grammar_rules import Rules, one_of, spaced
from vllm_rocm.text.reply_parser import Reading
from vllm_rocm.text.syntaxes.calls import CallParser, Tools


class Hermes(CallParser):
    STARTS: ClassVar[tuple[str, ...]] = ("<tool_call>",)
    OPENERS: ClassVar[tuple[str, ...]] = STARTS
    CLOSE, ARGUMENTS_KEY, QUOTES_NAMES = "</tool_call>", "arguments", True
    MARKERS = (*STARTS, CLOSE)

    def _calls(self) -> Reading[bool]:
        yield from self._take(*self.STARTS)
        if found := (yield from self._objects()):
            yield from self._take_after_blanks(self.CLOSE)
        return found

    @classmethod
    def grammar(cls, rules: Rules, tools: Tools) -> str:
        call = rules.json_calls(tools, cls.ARGUMENTS_KEY)
        return rules.several(spaced(rules.text(cls.STARTS[0]), call, rules.text(cls.CLOSE)))


class InternLm(Hermes):
    STARTS = OPENERS = ("<|action_start|><|plugin|>",)
    CLOSE, ARGUMENTS_KEY = "<|action_end|>", "parameters"
    MARKERS = ("<|action_start|>", "<|plugin|>", CLOSE)


class Granite(Hermes):
    """All calls stand in one list."""

    STARTS = ("<|tool_call|>", "<tool_call>")
    OPENERS: ClassVar[tuple[str, ...]] = STARTS
    MARKERS = (*STARTS, Hermes.CLOSE)

    @classmethod
    def grammar(cls, rules: Rules, tools: Tools) -> str:
        calls = rules.listed(rules.json_calls(tools, cls.ARGUMENTS_KEY))
        return spaced(one_of(map(rules.text, cls.STARTS)), calls)


class Phi(Granite):
    STARTS, OPENERS, CLOSE = ("<|tool_call|>", "functools"), ("<|tool_call|>",), "<|/tool_call|>"
    MARKERS = (*STARTS, CLOSE)
