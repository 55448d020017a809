"""Fits a conversation's calls and their results to a template, so that the model can pair them."""

import itertools
from collections.abc import Iterator
from typing import Any

from vllm_rocm.text.template_traits import CALL_ID, Message, TemplateTraits


def with_calls_shown(conversation: list[Message], traits: TemplateTraits) -> list[Message]:
    """Its messages are the caller's to change, and their calls are dicts."""
    if not traits.shows_calls:
        return conversation
    exchanges: list[list[Message]] = []  # a message, and any results that follow its calls
    for message in conversation:
        if message["role"] == "tool" and exchanges and "tool_calls" in exchanges[-1][0]:
            exchanges[-1].append(message)
        else:
            exchanges.append([message])
    numbers, fitted = itertools.count(), []
    for first, *results in exchanges:
        fitted += _exchange(first, results, traits, numbers) if "tool_calls" in first else [first]
    return fitted


def _exchange(
    message: Message, results: list[Message], traits: TemplateTraits, numbers: Iterator[int]
) -> list[Message]:
    calls = [dict(call) for call in message["tool_calls"]]
    places = {str(call.get("id")): at for at, call in enumerate(calls)}
    answered = [places.get(str(result.get("tool_call_id")), -1) for result in results]
    if len(places) < len(calls) or -1 in answered:  # only their order pairs them
        answered = [min(at, len(calls) - 1) for at in range(len(results))]
    by_call: list[list[Message]] = [[] for _ in calls]
    for at, result in zip(answered, results, strict=True):
        by_call[at].append(result)
    for call, its_results in zip(calls, by_call, strict=True):
        if new_id := _new_id(call, next(numbers), traits):
            call["id"] = new_id
            for result in its_results:
                result["tool_call_id"] = new_id
    if traits.shows_several_calls or len(calls) == 1:
        in_order = results if traits.shows_ids else itertools.chain(*by_call)
        return [message | {"tool_calls": calls}, *in_order]
    later = {"role": message["role"], **traits.content_beside_calls}
    return [
        each
        for at, call in enumerate(calls)
        for each in ((later if at else message) | {"tool_calls": [call]}, *by_call[at])
    ]


def _new_id(call: dict[str, Any], number: int, traits: TemplateTraits) -> str | None:
    if traits.names_calls_by_id and isinstance(function := call.get("function"), dict):
        return f"functions.{function.get('name')}:{number}"
    if traits.needs_short_ids and len(str(call.get("id"))) != len(CALL_ID):
        return f"{number:0{len(CALL_ID)}}"
    return None


def with_thought_shown(message: Message, traits: TemplateTraits) -> Message:
    """Templates have three names for it."""
    thought = message.get("reasoning_content") or message.get("reasoning")
    if not thought:
        return message
    message = {"reasoning": thought} | message | {"reasoning_content": thought}
    if not traits.reads_thinking or "thinking" in message:
        return message
    text = message.get("content")
    if traits.refuses_thinking_with_text and "tool_calls" in message and text:
        thought, message["content"] = f"{thought}\n{text}", ""
    return message | {"thinking": thought}
