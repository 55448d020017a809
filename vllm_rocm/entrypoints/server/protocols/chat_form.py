"""The pieces of a chat completion's body, for the protocols that are translated to one."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols.tools import NO_PARAMETERS
from vllm_rocm.entrypoints.server.protocols.wire import Json, without_nulls
from vllm_rocm.text.message_fitting import STAYS_IN_PLACE
from vllm_rocm.text.template_traits import INSTRUCTION_ROLES


def objects(name: str, value: Any) -> Iterator[Json]:
    return (without_nulls(f"Each of {name}", each) for each in checks.items(name, value))


def text_in(owner: Json, name: str, default: str | None = None) -> str:
    return checks.text(name, owner.get(name, default))


def unsupported(what: str, kind: object) -> ValueError:
    return ValueError(f"This server does not support {what} of the type {str(kind)[:100]!r}")


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def function(name: str, description: str, parameters: Any) -> Json:
    fields = {"name": name, "description": description, "parameters": parameters or NO_PARAMETERS}
    return {"type": "function", "function": fields}


def response_format(name: str, given: Any) -> Json:
    """The other protocols put the schema beside its type."""
    wanted = without_nulls(name, given)
    return {"type": wanted.get("type"), "json_schema": wanted}


def thought(text: str) -> Json:
    return {"role": "assistant", "reasoning": text}


def call(call_id: str, name: str, arguments: str) -> Json:
    made = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [made]}


def result(call_id: str, parts: list[Json]) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": parts or ""}


def merged(messages: Iterable[Json]) -> list[Json]:
    """One message for each turn, since many templates insist that roles alternate."""
    turns: list[Json] = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        if role == "tool":
            turns += run
            continue
        parts = [part for each in run for part in each.get("content", ())]
        turn = {"role": role, "content": parts}
        if role == "assistant":
            if any(part["type"] != "text" for part in parts):
                raise ValueError("An assistant's message cannot hold an image")
            turn["content"] = "".join(part["text"] for part in parts)
            turn["reasoning"] = "".join(each.get("reasoning", "") for each in run)
            turn["tool_calls"] = [made for each in run for made in each.get("tool_calls", ())]
            turn = {name: value for name, value in turn.items() if value}
        elif role != "user" and turns and turns[-1]["role"] not in INSTRUCTION_ROLES:
            turn[STAYS_IN_PLACE] = True
        turns.append(turn)
    return turns
