"""Forced calls in plain JSON, for a model whose own syntax is not known."""

from vllm_rocm.text.grammar_rules import Rules
from vllm_rocm.text.reply_parser import Reading
from vllm_rocm.text.syntaxes.calls import CallParser, Tools


class RequiredCalls(CallParser):
    """A list of calls."""

    STARTS = ("[",)

    @classmethod
    def grammar(cls, rules: Rules, tools: Tools) -> str:
        return rules.listed(rules.json_calls(tools, "arguments"))


class NamedCall(CallParser):
    """The whole reply is the arguments of the only tool."""

    def _read(self) -> Reading[None]:
        if (yield from self._peek()):  # the reply may end while the model still thinks
            self._emit("name", *self._tools)
            yield from self._copy_until("arguments")

    @classmethod
    def grammar(cls, rules: Rules, tools: Tools) -> str:
        return rules.json(*tools.values())
