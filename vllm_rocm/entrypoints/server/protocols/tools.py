"""What a chat request says about tools: how its reply is constrained, and how it is read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols.wire import Json, flag, without_nulls
from vllm_rocm.sampling_params import StructuredOutputsParams
from vllm_rocm.text.argument_types import loosened
from vllm_rocm.text.grammar_rules import NAME
from vllm_rocm.text.reply_form import Calls
from vllm_rocm.text.syntaxes.calls import CallParser
from vllm_rocm.text.syntaxes.plain import NamedCall, RequiredCalls

NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class ToolUse:
    tools: list[Json] | None  # for the template
    constraint: StructuredOutputsParams | None  # of the answer
    calls: Calls | None = None  # that a grammar admits
    syntax: type[CallParser] | None = None
    schemas: Json = field(default_factory=dict)  # of the tools that may be called
    only_one: bool = False
    is_named: bool = False

    @property
    def has_grammar(self) -> bool:
        return bool(self.constraint or self.calls)


def read_tool_use(
    body: Json,
    models_syntax: Callable[[], type[CallParser] | None],
    constraint: StructuredOutputsParams | None,
) -> ToolUse:
    """`constraint` is the request's own, which a forced call replaces."""
    tools = checks.items("tools", body.get("tools", []))
    schemas, choice = dict(map(_function, tools)), body.get("tool_choice", "auto")
    only_one = not flag(body, "parallel_tool_calls", default=True)
    if is_named := not isinstance(choice, str):
        function = without_nulls("tool_choice", choice).get("function")
        name = checks.text(
            "The name in tool_choice", without_nulls("Its function", function).get("name")
        )
        if name not in schemas:
            raise ValueError(f"tool_choice names {name[:200]!r}, which is not among the tools")
        schemas, only_one, choice = {name: schemas[name]}, True, "required"
    checks.one_of("tool_choice", choice, ("none", "auto", "required"))
    if choice == "required" and not tools:
        raise ValueError("tool_choice is required, but there are no tools")
    if choice == "none" or not tools:
        return ToolUse(tools or None, constraint)
    syntax = models_syntax()
    if syntax and not syntax.QUOTES_NAMES:
        for name in schemas:
            if not (name and NAME.fullmatch(name)):
                raise checks.invalid("A tool's name", "letters, digits and _-./$ alone", name)
    if choice == "required":
        syntax = syntax or (NamedCall if is_named else RequiredCalls)
        calls = Calls(syntax, schemas, only_one)
        return ToolUse(tools, None, calls, syntax, schemas, only_one, is_named)
    if syntax is None:
        raise ValueError(
            "The chat template shows no known syntax for calls, so tool_choice auto needs a server "
            "started with --tool-call-parser. Or name a tool, or say required or none."
        )
    if constraint is None:
        return ToolUse(tools, None, None, syntax, schemas, only_one)
    calls = Calls(syntax, {n: loosened(s) for n, s in schemas.items()}, only_one, strict=False)
    return ToolUse(tools, constraint, calls, syntax, schemas, only_one)


def _function(tool: Any) -> tuple[str, Json]:
    function = without_nulls("A tool's function", without_nulls("A tool", tool).get("function"))
    schema = function.get("parameters") or NO_PARAMETERS
    without_nulls("A tool's parameters", schema)
    return checks.text("A tool's name", function.get("name")), {"type": "object"} | schema
