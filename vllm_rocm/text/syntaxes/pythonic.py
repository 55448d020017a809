"""[name(key="text", other=1), ...]. It may be prose, so a call goes out only when it is whole."""

import re

from vllm_rocm.text.argument_types import argument_types, dumps, typed, value_of
from vllm_rocm.text.grammar_rules import NAME, NeedsJson, Rules, one_of
from vllm_rocm.text.reply_parser import WHITESPACE, Reading
from vllm_rocm.text.syntaxes.calls import CallParser, Tools
from vllm_rocm.text.syntaxes.llama import END, START, TAG

_PLAIN = re.compile(r"""[^"',()\[\]{}]*""")


class Pythonic(CallParser):
    MARKERS, OPENERS, ALSO_PROSE = (TAG, START, END), (TAG, START), ("[",)
    STARTS = OPENERS + ALSO_PROSE

    def _calls(self) -> Reading[bool]:
        yield from self._take(TAG, START)
        sign = yield from self._take_after_blanks("[")
        while sign:
            yield from self._take_run(WHITESPACE)
            if sign == "," and (yield from self._take("]")):
                break
            name = yield from self._take_run(NAME)
            if name not in self._tools or not (yield from self._take("(")):
                return False
            arguments = yield from self._keywords(name)
            if not (arguments and (sign := (yield from self._take_after_blanks(",", "]")))):
                return False
            self._emit("name", name)
            self._emit("arguments", arguments)
            self._held.clear()
            if sign == "]":
                break
        if sign:
            yield from self._take_after_blanks(END)
        return bool(sign)

    def _keywords(self, name: str) -> Reading[str]:
        """As JSON, or empty if they are not all keywords with literals."""
        schema, members = self._tools[name], []
        while not (yield from self._take_after_blanks(")")):
            key = (yield from self._take("**")) or (yield from self._take_run(NAME))
            if key != "**" and not (key and (yield from self._take_after_blanks("="))):
                return ""
            text = (yield from self._expression()).strip()
            try:
                value = value_of(text)
            except ValueError:
                return ""
            if key != "**":
                value = typed(text, argument_types(schema, key), quoted=True, python=True)
                members.append(f"{dumps(key)}: {value}")
            elif isinstance(value, dict):
                members.append(dumps(value)[1:-1])
            else:
                return ""
            yield from self._take(",")
        return f"{{{', '.join(filter(None, members))}}}"

    def _expression(self) -> Reading[str]:
        start, depth = len(self._held), 0
        while True:
            yield from self._take_run(_PLAIN)
            if quote := (yield from self._take('"""', "'''", '"', "'")):
                while (yield from self._take_until(quote, "\\")) == "\\":
                    self._advance(1 + bool((yield from self._peek(1))))
                yield from self._take(quote)
            elif not (sign := (yield from self._peek())) or (not depth and sign in ",)]}"):
                return "".join(self._held[start:])
            else:
                depth += (sign in "([{") - (sign in ")]}")
                self._advance(1)

    @classmethod
    def grammar(cls, rules: Rules, tools: Tools) -> str:
        def call(name: str) -> str:
            def member(key: str, value: dict[str, object]) -> str:
                return f"{rules.text(key + '=')} {rules.python_value(value, tools[name])}"

            try:
                arguments = rules.members(tools[name], tools[name], member, "/, ?/")
            except NeedsJson:
                arguments = '"**" ' + rules.json_arguments(tools[name])
            return f'{rules.text(name + "(")} {arguments} ")"'

        return rules.listed(one_of(map(call, tools)))
