"""[TOOL_CALLS] and a list of calls or, in later models, name[ARGS]{...} for each."""

from vllm_rocm.text.grammar_rules import NAME, Rules, one_of, spaced
from vllm_rocm.text.reasoning import ThoughtTags
from vllm_rocm.text.reply_parser import WHITESPACE, Reading
from vllm_rocm.text.syntaxes.calls import CallParser, Tools

_CALLS, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
THOUGHT = ThoughtTags("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))


class Mistral(CallParser):
    STARTS = OPENERS = (_CALLS,)
    MARKERS, QUOTES_NAMES = (_CALLS, _ID, _ARGUMENTS), True

    def _calls(self) -> Reading[bool]:
        yield from self._take(_CALLS)
        yield from self._take_run(WHITESPACE)
        if not (name := (yield from self._take_run(NAME))):
            return not (yield from self._sees(_CALLS)) and (yield from self._objects())
        if (yield from self._take(_ID)):
            yield from self._take_run(NAME)
        yield from self._take(_ARGUMENTS)
        return (yield from self._bare_call(name))

    @classmethod
    def grammar(cls, rules: Rules, tools: Tools) -> str:
        if _ARGUMENTS not in rules.specials or not all(map(NAME.fullmatch, tools)):
            return spaced(rules.text(_CALLS), rules.listed(rules.json_calls(tools, "arguments")))
        between = f"({rules.text(_ID)} /[0-9A-Za-z]{{9}}/)? {rules.text(_ARGUMENTS)}"
        call = one_of(
            f"{rules.text(name)} {between} {rules.json_arguments(schema)}"
            for name, schema in tools.items()
        )
        return rules.several(f"{rules.text(_CALLS)} {call}", '""')
