"""{"name": ..., "parameters": ...}, tagged or not, or <function=name>{...}</function>"""

from vllm_rocm.text.grammar_rules import NAME, Rules
from vllm_rocm.text.reply_parser import Reading
from vllm_rocm.text.syntaxes.calls import CallParser, Tools

TAG, START, END = "<|python_tag|>", "<|python_start|>", "<|python_end|>"


class Llama3Json(CallParser):
    MARKERS, OPENERS, ALSO_PROSE = (TAG, START, END), (TAG, START, "<function="), ("{", "[")
    STARTS, QUOTES_NAMES = OPENERS + ALSO_PROSE, True

    def _calls(self) -> Reading[bool]:
        yield from self._take(TAG, START)
        if (yield from self._take("<function=")):
            name = yield from self._take_run(NAME)
            found = bool((yield from self._take(">"))) and (yield from self._bare_call(name))
        else:
            found = yield from self._objects(marked=False)  # an answer in JSON may have a name too
        if found:
            yield from self._take_after_blanks("</function>", END)
        return found

    @classmethod
    def grammar(cls, rules: Rules, tools: Tools) -> str:
        call = rules.json_calls(tools, "parameters")
        return rules.several(f"({rules.text(TAG)} BLANK?)? {call}", "/; ?/")
