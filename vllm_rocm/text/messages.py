"""Checks the messages of a conversation, and gives their content one spelling."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from vllm_rocm import checks
from vllm_rocm.text.image_parts import IMAGE_FIELDS, is_image_part, source_in
from vllm_rocm.text.template_traits import (
    Message,
)

MAX_PARTS = 100_000  # in one conversation
TOOL_ROLES = ("tool", "ipython")
_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
_MEDIA = ("image", "audio", "video", "file", "input_")  # how the types of other parts begin


def checked_conversation(messages: Any) -> list[Message]:
    """Copies, which the caller may change."""
    conversation, parts_left = [], MAX_PARTS
    for given in checks.items("messages", messages):
        conversation.append(message := _checked(given, parts_left))
        parts_left -= len(parts) if isinstance(parts := message.get("content"), tuple) else 0
    if not conversation:
        raise ValueError("messages must not be empty")
    return conversation


def text_of(message: Any) -> str:
    """The plain text of a message's content."""
    return content_text(_checked(message, MAX_PARTS).get("content", ""))


def fields_of(value: Any) -> Any:
    """Also of a dataclass, or of a reply from OpenAI's client. Null means absent."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    return (
        {k: v for k, v in value.items() if v is not None} if isinstance(value, Mapping) else value
    )


def _checked(given: Any, parts_left: int) -> Message:
    """Its content is absent, a string, a tuple of parts, or data, such as a tool returns."""
    message: Message = fields_of(given)
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        raise checks.invalid("A message", "a dict with a role and content", given)
    if isinstance(given, Mapping) and "content" not in given and role != "assistant":
        raise checks.invalid("A message", "a dict with a role and content", given)
    if "refusal" in message and not message.get("content"):
        message["content"] = message["refusal"]
    content = message.get("content", "")
    if not (isinstance(content, str) or _is_data(content, role)):
        if len(parts := checks.items("content", content)) > parts_left:
            raise ValueError(f"messages may hold at most {MAX_PARTS:,} content parts")
        message["content"] = tuple(map(checked_part, parts)) or ""
        if role not in ("user", *TOOL_ROLES) and images_in(message):
            raise ValueError("Only a user's message or a tool's result can hold an image")
    return message


def _is_data(content: Any, role: str) -> bool:
    if role not in TOOL_ROLES:
        return isinstance(content, Mapping) and not _is_part(content)
    if isinstance(content, list):
        others = [item for item in content if not isinstance(item, str)]
        return not ((others and all(map(_is_part, others))) or any(map(is_image_part, others)))
    return isinstance(content, Mapping | int | float) and not is_image_part(content)


def _is_part(item: Any) -> bool:
    """A part keeps its payload under its type's name. A tool's record may just have a type."""
    if not isinstance(item, Mapping):
        return False
    kind = str(item.get("type", "text" if item.keys() == {"text"} else ""))
    is_known_type = kind in _TEXT_FIELDS or kind.startswith(_MEDIA)
    return is_known_type and _TEXT_FIELDS.get(kind, kind) in item


def checked_part(given: Any) -> dict[str, Any]:
    part = fields_of(given)
    part = part if isinstance(part, dict) else {"text": part}
    if "type" not in part:  # vLLM then goes by the field
        part["type"] = " and ".join(k for k in map(str, part) if k.startswith((*_MEDIA, "text")))
    kind = part["type"]
    checks.one_of("The type of a content part", kind, (*_TEXT_FIELDS, *IMAGE_FIELDS))
    if kind in IMAGE_FIELDS:
        return {"type": "image", "source": source_in(part)}
    text = checks.text("The text of a content part", part.get(_TEXT_FIELDS[kind]))
    return part if kind == "thinking" else part | {"type": "text", "text": text}


def content_text(content: Any) -> str:
    if isinstance(content, tuple):
        return "\n".join(part[part["type"]] for part in content if "image" not in part["type"])
    if isinstance(content, str):
        return content
    return json.dumps(content, ensure_ascii=False, default=str)


def images_in(message: Message) -> list[Any]:
    parts = content if isinstance(content := message.get("content"), tuple) else ()
    return [part["source"] for part in parts if part["type"] == "image"]
