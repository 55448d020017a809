"""functions.name:0 and JSON, between special tokens."""

from typing import Any

from vllm_rocm.text.grammar_rules import NAME, Rules, spaced
from vllm_rocm.text.reply_parser import WHITESPACE, Reading
from vllm_rocm.text.syntaxes.section import Section

_CALL, _ARGUMENTS, _END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"


class Kimi(Section):
    OPEN, CLOSE = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    STARTS = OPENERS = (OPEN, _CALL)
    MARKERS = (OPEN, CLOSE, _CALL, _ARGUMENTS, _END)

    def _call(self, marked: bool) -> Reading[bool]:
        if not (yield from self._take(_CALL)):
            return False
        yield from self._take_run(WHITESPACE)
        yield from self._take("functions.")
        name = yield from self._name_between("", ":")
        yield from self._take_run(NAME)  # its number, which a history gets anew
        found = (yield from self._take_after_blanks(_ARGUMENTS)) and (
            yield from self._bare_call(name)
        )
        if found:
            yield from self._take_after_blanks(_END)
        return bool(found)

    @classmethod
    def _call_grammar(cls, rules: Rules, name: str, schema: Any) -> str:
        head = f"{rules.text(f'{_CALL}functions.{name}:')} /[0-9]{{1,6}}/ {rules.text(_ARGUMENTS)}"
        return spaced(head, rules.json_arguments(schema), rules.text(_END))
