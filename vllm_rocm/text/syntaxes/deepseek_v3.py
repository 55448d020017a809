"""A name and JSON between special tokens. V3 and R1 put the JSON in a fence, and V3.1 does not."""

from typing import Any

from vllm_rocm.text.grammar_rules import NAME, Rules, spaced
from vllm_rocm.text.reply_parser import Reading
from vllm_rocm.text.syntaxes.section import Section

_CALL, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


class DeepSeekV31(Section):
    OPEN, CLOSE = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    STARTS = OPENERS = (OPEN,)
    MARKERS = (OPEN, CLOSE, _CALL, _SEPARATOR, _END)

    def _call(self, marked: bool) -> Reading[bool]:
        name = yield from self._name_between(_CALL, _SEPARATOR)
        if found := (yield from self._bare_call(name)):
            yield from self._take_after_blanks(_END)
        return found

    @classmethod
    def _call_grammar(cls, rules: Rules, name: str, schema: Any) -> str:
        head = rules.text(_CALL + name + _SEPARATOR)
        return spaced(head, rules.json_arguments(schema), rules.text(_END))


class DeepSeekV3(DeepSeekV31):
    def _call(self, marked: bool) -> Reading[bool]:
        if not (yield from self._name_between(_CALL, _SEPARATOR)):  # the word "function"
            return False
        name = yield from self._take_run(NAME)
        yield from self._take_after_blanks("```json", "```")
        if found := (yield from self._bare_call(name)):
            yield from self._take_after_blanks("```")
            yield from self._take_after_blanks(_END)
        return found

    @classmethod
    def _call_grammar(cls, rules: Rules, name: str, schema: Any) -> str:
        head = rules.text(f"{_CALL}function{_SEPARATOR}{name}\n```json")
        return spaced(head, rules.json_arguments(schema), rules.text("```" + _END))
