"""Checks the messages of a conversation, and puts them in forms that its template shows."""

import dataclasses
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vllm_rocm import checks
from vllm_rocm.text.template_traits import INSTRUCTION_ROLES, ContentForms, Message, TemplateTraits

_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
_MEDIA = ("image", "audio", "video", "file", "input_")  # how the types of other parts begin


def fitted(messages: Any, traits: TemplateTraits) -> list[Message]:
    conversation = [_checked(message) for message in checks.items("messages", messages)]
    if not conversation:
        raise ValueError("messages must not be empty")
    for message in conversation:
        if message["role"] == "developer" and not traits.knows_developer:
            message["role"] = "system"
    return [_fit(message, traits) for message in _with_instructions_shown(conversation, traits)]


def text_of(message: Any) -> str:
    """The plain text of a message's content."""
    return _text(_checked(message).get("content", ""))


def _fields(value: Any) -> Any:
    """Also of a dataclass, or of a reply from OpenAI's client. Null means absent."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    return (
        {k: v for k, v in value.items() if v is not None} if isinstance(value, Mapping) else value
    )


def _checked(given: Any) -> Message:
    """Its content is absent, a string, a tuple of parts, or the data that a tool returned."""
    message: Message = _fields(given)
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        raise checks.invalid("A message", "a dict with a role and content", given)
    if isinstance(given, Mapping) and "content" not in given and role != "assistant":
        raise checks.invalid("A message", "a dict with a role and content", given)
    if "refusal" in message and not message.get("content"):
        message["content"] = message["refusal"]
    if "reasoning" in message:  # the server's name for what templates call reasoning_content
        message.setdefault("reasoning_content", message["reasoning"])
    content = message.get("content", "")
    if not (isinstance(content, str) or (role in ("tool", "ipython") and _is_data(content))):
        message["content"] = tuple(map(_part, checks.items("content", content))) or ""
    return message


def _is_data(content: Any) -> bool:
    def is_part(item: Any) -> bool:
        if not isinstance(item, Mapping):
            return isinstance(item, str)
        kind = str(item.get("type", "text" if item.keys() == {"text"} else ""))
        return kind in _TEXT_FIELDS or kind.startswith(_MEDIA)

    if isinstance(content, list):
        return not all(map(is_part, content))
    return isinstance(content, Mapping | int | float)


def _part(given: Any) -> dict[str, Any]:
    part = _fields(given)
    part = {"type": "text"} | (part if isinstance(part, dict) else {"text": part})
    checks.one_of("The type of a content part", part["type"], _TEXT_FIELDS)
    text = checks.text("The text of a content part", part.get(_TEXT_FIELDS[part["type"]]))
    return part if part["type"] == "thinking" else part | {"type": "text", "text": text}


def _text(content: Any) -> str:
    if isinstance(content, tuple):
        return "\n".join(part[part["type"]] for part in content)
    if isinstance(content, str):
        return content
    return json.dumps(content, ensure_ascii=False, default=str)


def _with_instructions_shown(conversation: list[Message], traits: TemplateTraits) -> list[Message]:
    """Many templates have room for one system message, at the start. Then it takes in the rest."""
    found = [(at, m) for at, m in enumerate(conversation) if m["role"] in INSTRUCTION_ROLES]
    if all(
        message["role"]
        in (traits.second_instructions if at == count else traits.later_instructions)
        for count, (at, message) in enumerate(found)
        if at
    ):
        return conversation
    texts = [_text(message.get("content", "")) for _, message in found]
    first = found[0][1] | {"content": "\n\n".join(filter(None, texts))}
    return [first, *(m for m in conversation if m["role"] not in INSTRUCTION_ROLES)]


def _fit(message: Message, traits: TemplateTraits) -> Message:
    # Templates take the mere presence of the key for a call.
    if calls := checks.items("tool_calls", message.pop("tool_calls", [])):
        message["tool_calls"] = [_call(_fields(call), traits) for call in calls]
        if "content" not in message:
            return message | traits.content_beside_calls
    return message | {
        "content": _content(message.get("content", ""), traits.forms(message["role"]))
    }


def _content(content: Any, forms: ContentForms) -> Any:
    if isinstance(content, tuple):
        thinks = any(part["type"] == "thinking" for part in content)
        if forms.thinking_parts if thinks else forms.all_parts:
            return list(content)
    elif forms.data and not isinstance(content, str):
        return content
    text = _text(content)
    return [{"type": "text", "text": text}] if forms.first_part and not forms.string else text


def _call(call: Any, traits: TemplateTraits) -> Any:
    """OpenAI's arguments are JSON text, and many templates need an object."""
    if not isinstance(call, dict):
        raise checks.invalid("A tool call", "a dict", call)
    if not isinstance(function := call.get("function"), Mapping):
        return call
    arguments = function.get("arguments")
    if arguments is None or (isinstance(arguments, str) and arguments.strip() in ("", "null")):
        arguments = "{}"
    if isinstance(arguments, str) and not traits.keeps_argument_text:
        arguments = _parsed(arguments, traits)
    return call | {"function": {**function, "arguments": arguments}}


def _parsed(arguments: str, traits: TemplateTraits) -> Any:
    """A call that max_tokens cut short stays in the history, and keeps its text."""
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(arguments), dict):
            return parsed
    return arguments if traits.takes_argument_text else {"arguments": arguments}
