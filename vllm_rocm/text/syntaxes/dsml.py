"""The markup of DeepSeek V3.2 and V4, in which an argument's tag says whether it is a string."""

from contextlib import suppress
from typing import Any

from vllm_rocm.text import json_schemas
from vllm_rocm.text.argument_types import STRING, Types
from vllm_rocm.text.grammar_rules import NeedsJson, Rules, one_of
from vllm_rocm.text.reply_parser import Reading
from vllm_rocm.text.syntaxes.tagged import Tagged

_TOKEN = "｜DSML｜"
_A_STRING, _NO_STRING = ' string="true">', ' string="false">'


class DeepSeekV32(Tagged):
    OPEN, CLOSE = f"<{_TOKEN}function_calls>", f"</{_TOKEN}function_calls>"
    NAME_TAGS, END = (f'<{_TOKEN}invoke name="', '">'), f"</{_TOKEN}invoke>"
    KEY_TAGS, VALUE_TAGS = (f'<{_TOKEN}parameter name="', '"'), ("", f"</{_TOKEN}parameter>")
    STARTS = OPENERS = (OPEN, NAME_TAGS[0])  # in a long context, the first may be left out
    MARKERS = (_TOKEN,)

    def _argument(self, types: Types) -> Reading[None]:
        said = yield from self._take(_A_STRING, _NO_STRING, ">")
        is_string = said == _A_STRING and (not types or "string" in types)
        yield from self._bare_value(STRING if is_string else types, quoted=said == _NO_STRING)

    @classmethod
    def _value_grammar(cls, rules: Rules, schema: Any, root: Any) -> str:
        def form(choice: Any) -> str:
            closer = cls.VALUE_TAGS[1]
            with suppress(NeedsJson):
                if choice:
                    return f"{rules.text(_A_STRING)} {rules.bare_string([choice], closer)}"
            return f"{rules.text(_NO_STRING)} {rules.json_value(choice, root)} {rules.text(closer)}"

        return one_of(map(form, json_schemas.choices(schema, root)))


class DeepSeekV4(DeepSeekV32):
    OPEN, CLOSE = f"<{_TOKEN}tool_calls>", f"</{_TOKEN}tool_calls>"
    STARTS = OPENERS = (OPEN, DeepSeekV32.NAME_TAGS[0])
