"""What a chat request says about tools: how its reply is constrained, and how it is read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from vllm_rocm import checks
from vllm_rocm.entrypoints.openai.protocol import Json, flag, without_nulls
from vllm_rocm.text.reply_parser import ReplyParser
from vllm_rocm.text.tool_calls import TOOL_PARSERS, NamedCall, RequiredCalls

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolUse:
    tools: list[Json] | None = None  # for the template
    parser: Callable[[], ReplyParser] | None = None
    schema: Json | None = None  # that the reply must follow
    finish_reason: str = "tool_calls"
    only_one: bool = False


def read_tool_use(body: Json, auto_parser: str | None) -> ToolUse:
    tools = checks.items("tools", body.get("tools", []))
    schemas, choice = dict(map(_function, tools)), body.get("tool_choice", "auto")
    only_one = not flag(body, "parallel_tool_calls", default=True)
    if not isinstance(choice, str):
        function = without_nulls("tool_choice", choice).get("function")
        name = checks.text(
            "The name in tool_choice", without_nulls("Its function", function).get("name")
        )
        if name not in schemas:
            raise ValueError(f"tool_choice names {name[:200]!r}, which is not among the tools")
        return ToolUse(tools, partial(NamedCall, name), schemas[name], finish_reason="stop")
    checks.one_of("tool_choice", choice, ("none", "auto", "required"))
    if choice == "required":
        if not tools:
            raise ValueError("tool_choice is required, but there are no tools")
        return ToolUse(tools, RequiredCalls, _list_of_calls(schemas, only_one))
    if choice == "none" or not tools:
        return ToolUse(tools or None)
    if auto_parser is None:
        raise ValueError(
            "tool_choice auto needs a server started with --enable-auto-tool-choice and "
            "--tool-call-parser. Name a tool, or say required or none."
        )
    return ToolUse(tools, TOOL_PARSERS[auto_parser], only_one=only_one)


def _function(tool: Any) -> tuple[str, Json]:
    function = without_nulls("A tool's function", without_nulls("A tool", tool).get("function"))
    schema = function.get("parameters") or _NO_PARAMETERS
    without_nulls("A tool's parameters", schema)
    return checks.text("A tool's name", function.get("name")), {"type": "object"} | schema


def _list_of_calls(schemas: dict[str, Json], only_one: bool) -> Json:
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{index}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, name in enumerate(schemas)
    ]
    moved = {str(i): _moved(each, f"#/$defs/{i}") for i, each in enumerate(schemas.values())}
    most = {"maxItems": 1} if only_one else {}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, **most, "$defs": moved}


def _moved(schema: Any, root: str) -> Any:
    """Its references point into itself, and must still do so inside the larger schema."""
    if isinstance(schema, list):
        return [_moved(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(each, root) for key, each in schema.items()}
    if isinstance(moved.get("$id"), str):
        del moved["$id"]  # references would be resolved against it
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = root + target[1:]
    return moved
