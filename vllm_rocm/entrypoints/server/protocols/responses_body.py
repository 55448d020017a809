"""A body of /v1/responses, as that of a chat completion."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols import chat_form as form
from vllm_rocm.entrypoints.server.protocols.chat_form import objects, text_in, unsupported
from vllm_rocm.entrypoints.server.protocols.wire import Json, without_nulls
from vllm_rocm.logger import warn_once

# Models know no tool that takes free text, so to them it is a function of one string.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Tool(NamedTuple):
    function: Json  # as the model sees it
    naming: Json  # the fields that name it in a call
    is_custom: bool


def offered_tools(body: Json) -> list[Json]:
    """Unasked, Codex declares a search beside its own tools, always with this field."""
    given = list(objects("tools", body.get("tools", [])))
    own = [t for t in given if t.get("type") != "web_search" or "external_web_access" not in t]
    if 0 < len(own) < len(given):
        warn_once("This server has no web_search tool, so the model is not offered one")
    return own or given


def tools_by_name(offered: list[Json]) -> dict[str, Tool]:
    tools = {}
    for outer in offered:
        is_group = outer.get("type") == "namespace"
        group = {"namespace": text_in(outer, "name")} if is_group else {}
        for tool in objects("tools", outer.get("tools")) if is_group else [outer]:
            if (kind := tool.get("type")) not in ("function", "custom"):
                raise unsupported("a tool", kind)
            naming = group | {"name": text_in(tool, "name")}
            about = text_in(tool, "description", "")
            input_format = without_nulls("format", tool.get("format", {}))
            if grammar := text_in(input_format, "definition", ""):
                about += f"\n\nThe input follows this grammar:\n{grammar}"
            if (name := _flat_name(naming)) in tools:
                raise ValueError(f"Two tools have the name {name[:200]!r}")
            schema = _FREE_TEXT if kind == "custom" else tool.get("parameters")
            tools[name] = Tool(form.function(name, about, schema), naming, kind == "custom")
    return tools


def _flat_name(naming: Json) -> str:
    if len(group := text_in(naming, "namespace", "")) > 256:  # each of its tools repeats it
        raise checks.invalid("A namespace's name", "256 characters or less", group)
    return f"{group}__{text_in(naming, 'name')}" if group else text_in(naming, "name")


def as_chat(body: Json, tools: dict[str, Tool]) -> Json:
    if "message.output_text.logprobs" in checks.items("include", body.get("include", [])):
        raise ValueError("This route does not support message.output_text.logprobs")
    chat = body | {"messages": form.merged(_messages(body))}
    choice, names = body.get("tool_choice", "auto"), set(tools)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        names = set(map(_flat_name, objects("The tools of tool_choice", choice.get("tools"))))
        choice = text_in(choice, "mode", "auto")
    elif isinstance(choice, dict):
        if choice.get("type") not in ("function", "custom"):
            raise unsupported("a tool_choice", choice.get("type"))
        choice = {"function": {"name": _flat_name(without_nulls("tool_choice", choice))}}
    chat["tools"] = [tool.function for name, tool in tools.items() if name in names]
    chat["tool_choice"] = choice
    if "effort" in (reasoning := without_nulls("reasoning", body.get("reasoning", {}))):
        chat["reasoning_effort"] = text_in(reasoning, "effort")
    if "format" in (text := without_nulls("text", body.get("text", {}))):
        chat["response_format"] = form.response_format("text.format", text["format"])
    return chat


def _messages(body: Json) -> Iterator[Json]:
    if instructions := text_in(body, "instructions", ""):
        yield {"role": "system", "content": _parts(instructions)}
    given = body.get("input")
    listed = [{"role": "user", "content": given}] if isinstance(given, str) else given
    for item in objects("input", listed):
        match item.get("type", "item_reference" if item.keys() == {"id"} else "message"):
            case "message":
                checks.one_of(
                    "role", item.get("role"), ("user", "assistant", "system", "developer")
                )
                yield {"role": item["role"], "content": _parts(item.get("content"))}
            case "reasoning":
                parts = objects("content", item.get("content") or item.get("summary", []))
                if text := "\n\n".join(text_in(part, "text") for part in parts):
                    yield form.thought(text)
            case "function_call":
                arguments = text_in(item, "arguments")
                yield form.call(text_in(item, "call_id"), _flat_name(item), arguments)
            case "custom_tool_call":
                arguments = json.dumps({"input": text_in(item, "input")}, ensure_ascii=False)
                yield form.call(text_in(item, "call_id"), _flat_name(item), arguments)
            case "function_call_output" | "custom_tool_call_output":
                yield form.result(text_in(item, "call_id"), _parts(item.get("output"), "output"))
            case kind:
                raise unsupported("an item", kind)


def _parts(content: Any, name: str = "content") -> list[Json]:
    if isinstance(content, str):
        return [form.text_part(content)]
    return list(map(_part, objects(name, content)))


def _part(part: Json) -> Json:
    kind = part.get("type")
    if kind in ("input_text", "output_text", "text", "refusal"):
        return form.text_part(text_in(part, "refusal" if kind == "refusal" else "text"))
    if kind != "input_image":
        raise unsupported("a part", kind)
    if "file_id" in part:
        raise ValueError("This server stores no files, so an image cannot have a file_id")
    return form.image_part(text_in(part, "image_url"))
