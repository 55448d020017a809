"""What a chat request says about tools: how its reply is constrained, and how it is read."""

from dataclasses import dataclass
from typing import Any

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols.wire import Json, flag, without_nulls
from vllm_rocm.sampling_params import StructuredOutputsParams
from vllm_rocm.text.reply_form import Calls
from vllm_rocm.text.tool_calls import TOOL_PARSERS, CallParser, NamedCall, RequiredCalls

_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class ToolUse:
    tools: list[Json] | None  # for the template
    constraint: StructuredOutputsParams | None  # of the answer
    calls: Calls | None = None  # that a grammar admits
    parser: type[CallParser] | None = None
    names: frozenset[str] = frozenset()
    only_one: bool = False
    finish_reason: str = "tool_calls"

    @property
    def has_grammar(self) -> bool:
        return bool(self.constraint or self.calls)

    def new_parser(self) -> CallParser | None:
        return self.parser(self.names, amid_prose=self.calls is None) if self.parser else None


def read_tool_use(
    body: Json, auto_parser: str | None, constraint: StructuredOutputsParams | None
) -> ToolUse:
    """`constraint` is the request's own, which a forced call replaces."""
    tools = checks.items("tools", body.get("tools", []))
    schemas, choice = dict(map(_function, tools)), body.get("tool_choice", "auto")
    names, only_one = frozenset(schemas), not flag(body, "parallel_tool_calls", default=True)
    if not isinstance(choice, str):
        function = without_nulls("tool_choice", choice).get("function")
        name = checks.text(
            "The name in tool_choice", without_nulls("Its function", function).get("name")
        )
        if name not in schemas:
            raise ValueError(f"tool_choice names {name[:200]!r}, which is not among the tools")
        arguments = StructuredOutputsParams(json=schemas[name])
        return ToolUse(tools, arguments, None, NamedCall, frozenset([name]), finish_reason="stop")
    checks.one_of("tool_choice", choice, ("none", "auto", "required"))
    if choice == "required":
        if not tools:
            raise ValueError("tool_choice is required, but there are no tools")
        calls = Calls(RequiredCalls.FRAME, schemas, only_one)
        return ToolUse(tools, None, calls, RequiredCalls, names)
    if choice == "none" or not tools:
        return ToolUse(tools or None, constraint)
    if auto_parser is None:
        raise ValueError(
            "tool_choice auto needs a server started with --enable-auto-tool-choice and "
            "--tool-call-parser. Name a tool, or say required or none."
        )
    parser = TOOL_PARSERS[auto_parser]
    admitted = Calls(parser.FRAME, dict.fromkeys(schemas), only_one) if constraint else None
    return ToolUse(tools, constraint, admitted, parser, names, only_one)


def _function(tool: Any) -> tuple[str, Json]:
    function = without_nulls("A tool's function", without_nulls("A tool", tool).get("function"))
    schema = function.get("parameters") or _NO_PARAMETERS
    without_nulls("A tool's parameters", schema)
    return checks.text("A tool's name", function.get("name")), {"type": "object"} | schema
