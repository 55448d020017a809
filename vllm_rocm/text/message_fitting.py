"""Puts the messages of a conversation in forms that its template shows."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vllm_rocm import checks
from vllm_rocm.text.call_history import with_calls_shown, with_thought_shown
from vllm_rocm.text.image_prompts import ImagePrompts
from vllm_rocm.text.messages import (
    TOOL_ROLES,
    checked_conversation,
    checked_part,
    content_text,
    fields_of,
    images_in,
)
from vllm_rocm.text.template_traits import (
    CALL_ID,
    INSTRUCTION_ROLES,
    ContentForms,
    Message,
    TemplateTraits,
    mark,
)

# A field of a later system message. Moved to the start, each new one would cost the cached prefix.
STAYS_IN_PLACE = "stays_in_place"
_IMAGES = "images of the parts"  # a field of a message, since results may yet change places
_NUMBERS = (bool, int, float)


def fitted_to_template(
    messages: Any, traits: TemplateTraits, image_prompts: ImagePrompts | None
) -> tuple[list[Message], list[Any]]:
    """The conversation, and the sources of its images in the order of their marks."""
    conversation = checked_conversation(messages)
    for message in conversation:
        if message["role"] == "developer" and not traits.knows_developer:
            message["role"] = "system"
    conversation = _with_instructions_shown(_with_reminders_shown(conversation, traits), traits)
    _mark_images(conversation, traits, image_prompts)
    conversation = [with_thought_shown(m, traits) for m in _with_data_shown(conversation, traits)]
    conversation = with_calls_shown(conversation, traits)
    return conversation, [source for each in conversation for source in each.pop(_IMAGES, ())]


def _mark_images(
    conversation: list[Message], traits: TemplateTraits, image_prompts: ImagePrompts | None
) -> None:
    """Where the template would lose an image's part, the model's own mark goes in as text."""
    for message in conversation:
        message[_IMAGES] = images_in(message)
    if not (count := sum(len(message[_IMAGES]) for message in conversation)):
        return
    if image_prompts is None:
        raise ValueError("This chat takes no images")
    image_prompts.check_count(count)
    for message in (each for each in conversation if each[_IMAGES]):
        forms, parts = traits.forms(message["role"]), message["content"]
        is_shown = forms.image_part and _shows_parts(parts, forms)
        shown = {"type": forms.image_part} if is_shown else checked_part(image_prompts.placeholder)
        message["content"] = tuple(shown if part["type"] == "image" else part for part in parts)


def _with_reminders_shown(conversation: list[Message], traits: TemplateTraits) -> list[Message]:
    """Where the template has no room for them, they join a neighbour, so that roles alternate."""
    runs: list[list[Message]] = []
    joins_next = False
    for message in conversation:
        is_lost = message.pop(STAYS_IN_PLACE, False) and (
            message["role"] not in traits.later_instructions
        )
        follows_input = bool(runs) and runs[-1][0]["role"] in ("user", "tool")
        if (is_lost and follows_input) or (joins_next and message["role"] == "user"):
            runs[-1].append(message)
        else:
            runs.append([message | {"role": "user"} if is_lost else message])
        joins_next = is_lost and runs[-1][0]["role"] == "user"
    return [run[0] | {"content": _joined(run)} if run[1:] else run[0] for run in runs]


def _joined(messages: list[Message]) -> tuple[Any, ...]:
    contents = (message.get("content", "") for message in messages)
    listed = (
        each if isinstance(each, tuple) else [checked_part(content_text(each))] for each in contents
    )
    return tuple(part for parts in listed for part in parts)


def _with_instructions_shown(conversation: list[Message], traits: TemplateTraits) -> list[Message]:
    """Many templates have room for one system message, at the start. Then it takes in the rest."""
    found = [(at, m) for at, m in enumerate(conversation) if m["role"] in INSTRUCTION_ROLES]

    def is_shown(earlier: int, at: int, message: Message) -> bool:
        follows_only_instructions = at == earlier
        roles = (
            traits.second_instructions if follows_only_instructions else traits.later_instructions
        )
        return at == 0 or message["role"] in roles

    if all(is_shown(earlier, *each) for earlier, each in enumerate(found)):
        return conversation
    texts = [content_text(message.get("content", "")) for _, message in found]
    first = found[0][1] | {"content": "\n\n".join(filter(None, texts))}
    return [first, *(m for m in conversation if m["role"] not in INSTRUCTION_ROLES)]


def _with_data_shown(conversation: list[Message], traits: TemplateTraits) -> list[Message]:
    """A template that prints no data whole may yet read its fields, so it is tried with marks."""
    result = [_fitted_message(message, traits) for message in conversation]
    doubted = {}
    for at, message in enumerate(conversation):
        if not isinstance(data := message.get("content", ""), str | tuple):
            forms = traits.forms(message["role"])
            if not (forms.data_list if isinstance(data, list) else forms.data):
                doubted[at] = data
    if not doubted:
        return result
    trial, shown = result[:], set()
    with suppress(RecursionError):
        for at, data in doubted.items():
            trial[at] = result[at] | {"content": _marked(data, mark(at))}
        shown = traits.marks_shown(trial)
    # A number has no fields. Its mark showed as any string would.
    for at in (at for at, data in doubted.items() if at not in shown or type(data) in _NUMBERS):
        data, role = doubted[at], result[at]["role"]
        if role not in TOOL_ROLES:
            raise checks.invalid("content", "a string or a list for this chat template", data)
        is_text = data and isinstance(data, list) and all(isinstance(item, str) for item in data)
        result[at]["content"] = _content(
            "\n".join(data) if is_text else content_text(data), traits.forms(role)
        )
    return result


def _marked(data: Any, mark: str) -> Any:
    """Templates branch on a type, so that stays."""
    if isinstance(data, Mapping):
        return {key: each if key == "type" else _marked(each, mark) for key, each in data.items()}
    return [_marked(each, mark) for each in data] if isinstance(data, list) else mark


def _fitted_message(message: Message, traits: TemplateTraits) -> Message:
    # Templates take the mere presence of the key for a call.
    calls = checks.items("tool_calls", message.pop("tool_calls", []))
    if message.get("function_call") and not traits.shows_legacy_call:
        if not traits.shows_calls:
            raise ValueError("The chat template would leave out a message's function_call")
        function = fields_of(message.pop("function_call"))
        calls.append({"id": CALL_ID, "type": "function", "function": function})
    if calls:
        message["tool_calls"] = [_call(fields_of(call), traits) for call in calls]
    if "content" not in message and calls:
        return message | traits.content_beside_calls
    if "content" not in message and message.get("function_call"):
        return message | traits.content_beside_legacy_call
    return message | {
        "content": _content(message.get("content", ""), traits.forms(message["role"]))
    }


def _shows_parts(parts: tuple[Any, ...], forms: ContentForms) -> bool:
    thinks = any(part["type"] == "thinking" for part in parts)
    return forms.thinking_parts if thinks else forms.all_parts


def _content(content: Any, forms: ContentForms) -> Any:
    if isinstance(content, tuple):
        if _shows_parts(content, forms):
            return list(content)
    elif not isinstance(content, str):
        return content
    text = content_text(content)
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
