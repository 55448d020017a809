"""A body of /v1/messages, as that of a chat completion."""

import json
from collections.abc import Iterator
from typing import Any

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols import chat_form as form
from vllm_rocm.entrypoints.server.protocols.chat_form import objects, text_in, unsupported
from vllm_rocm.entrypoints.server.protocols.wire import Json, flag, without_nulls

_BILLING = "x-anthropic-billing-header"  # it differs every time, so no prefix would be cached
_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": None}
_THINKING = ("enabled", "adaptive", "between_tools", "disabled")
_SWITCHES = ("enable_thinking", "thinking")  # templates know one or the other


def as_chat(body: Json, template_defaults: Json | None) -> Json:
    tools = list(map(_tool, objects("tools", body.get("tools", []))))
    chat = body | {"tools": tools, **_conversation(body, tools), **_tool_choice(body)}
    if "stop_sequences" in body:
        chat["stop"] = checks.items("stop_sequences", body["stop_sequences"])
    config = without_nulls("output_config", body.get("output_config", {}))
    if "effort" in config:
        chat["reasoning_effort"] = text_in(config, "effort")
    if wanted := config.get("format", body.get("output_format")):  # the second is its older name
        chat["response_format"] = form.response_format("output_config.format", wanted)
    kind = without_nulls("thinking", body.get("thinking", {"type": "disabled"})).get("type")
    checks.one_of("The type of thinking", kind, _THINKING)
    switches = dict.fromkeys(_SWITCHES, kind != "disabled")
    if "thinking" not in body:
        switches |= template_defaults or {}
    given = without_nulls("chat_template_kwargs", body.get("chat_template_kwargs", {}))
    return chat | {"chat_template_kwargs": switches | given}


def _tool(tool: Json) -> Json:
    if (kind := tool.get("type", "custom")) != "custom":
        raise unsupported("a tool", kind)
    name, about = text_in(tool, "name"), text_in(tool, "description", "")
    if examples := tool.get("input_examples"):
        about += f"\n\nExamples of its input: {json.dumps(examples, ensure_ascii=False)}"
    return form.function(name, about, tool.get("input_schema"))


def _tool_choice(body: Json) -> Json:
    choice = without_nulls("tool_choice", body.get("tool_choice", {"type": "auto"}))
    checks.one_of("The type of tool_choice", choice.get("type"), _CHOICES)
    return {
        "tool_choice": _CHOICES[choice["type"]] or {"function": {"name": choice.get("name")}},
        "parallel_tool_calls": not flag(choice, "disable_parallel_tool_use"),
    }


def _conversation(body: Json, tools: list[Json]) -> Json:
    """A message may add to `tools`."""
    if not (given := list(objects("messages", body.get("messages")))):
        raise ValueError("messages must not be empty")
    given.insert(0, {"role": "system", "content": body.get("system", "")})
    messages = form.merged(each for message in given for each in _messages(message, tools))
    continues = bool(messages) and messages[-1]["role"] == "assistant"
    if continues and "tool_calls" in messages[-1]:
        raise ValueError("The last message has a tool_use, so a tool_result must follow it")
    if continues and "content" not in messages[-1]:  # there is nothing to continue
        messages, continues = messages[:-1], False
    return {"messages": messages, "continue_final_message": continues}


def _messages(message: Json, tools: list[Json]) -> Iterator[Json]:
    checks.one_of("role", role := message.get("role"), ("user", "assistant", "system"))
    for block in _blocks(message.get("content")):
        match role, block.get("type"):
            case "assistant", "thinking":
                yield form.thought(text_in(block, "thinking"))
            case "assistant", "redacted_thinking":
                pass  # only Anthropic can read it
            case "assistant", "tool_use":
                without_nulls("The input of a tool_use", block.get("input"))
                arguments = json.dumps(block["input"], ensure_ascii=False)
                yield form.call(text_in(block, "id"), text_in(block, "name"), arguments)
            case "user", "tool_result":
                parts = [form.text_part("Error:")] if flag(block, "is_error") else []
                parts += map(_part, _blocks(block.get("content", [])))
                yield form.result(text_in(block, "tool_use_id"), parts)
            case "system", "tool_addition" | "tool_removal":
                yield {"role": role, "content": [_tool_change(block, tools)]}
            case "system", "text":
                if (text := text_in(block, "text")).startswith(_BILLING):
                    text = text.partition("\n")[2]
                if text:
                    yield {"role": role, "content": [form.text_part(text)]}
            case _:
                yield {"role": role, "content": [_part(block)]}


def _tool_change(block: Json, tools: list[Json]) -> Json:
    tool = without_nulls("tool", block.get("tool"))
    if tool.get("type") == "tool_definition":
        tools.append(_tool(tool := without_nulls("definition", tool.get("definition"))))
    when = "now" if block["type"] == "tool_addition" else "no longer"
    return form.text_part(f"The tool {text_in(tool, 'name')} is {when} available.")


def _blocks(content: Any) -> Iterator[Json]:
    return objects("content", [form.text_part(content)] if isinstance(content, str) else content)


def _part(block: Json) -> Json:
    if (kind := block.get("type")) == "text":
        return form.text_part(text_in(block, "text"))
    if kind == "tool_reference":  # the model sees every tool, deferred or not
        return form.text_part(f"The tool {text_in(block, 'tool_name')} is now available.")
    if kind != "image":
        raise unsupported("a block", kind)
    source = without_nulls("An image's source", block.get("source"))
    checks.one_of("The type of an image's source", source.get("type"), ("base64", "url"))
    if source["type"] == "url":
        return form.image_part(text_in(source, "url"))
    return form.image_part(f"data:{text_in(source, 'media_type')};base64,{text_in(source, 'data')}")
