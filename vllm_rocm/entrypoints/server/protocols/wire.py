"""JSON in and out, and the limits on a body."""

import json
from collections.abc import Callable
from typing import Any

from vllm_rocm import checks, text_files

MAX_BODY_BYTES = 2**25  # agents keep their screenshots within Anthropic's 32 MB
MAX_NESTING = 100
MAX_COMMAS, MAX_BRACKETS = 1_200_000, 2**18  # nothing else runs while their values are parsed
Json = dict[str, Any]
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
DONE = "data: [DONE]\n\n"


def named_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {dumps(event)}\n\n"


def dumps(content: Any, default: Callable[[Any], Any] | None = None) -> str:
    return json.dumps(content, allow_nan=False, separators=(",", ":"), default=default)


def loads(data: bytes | str) -> Json:
    """An object, without the fields that are null."""
    too_deep = ValueError(f"The JSON is nested more than {MAX_NESTING} deep")
    text = text_files.decode("The body", data) if isinstance(data, bytes) else data
    if text.count(",") > MAX_COMMAS or text.count("[") + text.count("{") > MAX_BRACKETS:
        raise ValueError(
            f"The JSON has more than {MAX_COMMAS} commas, or {MAX_BRACKETS} opening brackets"
        )
    try:
        content = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"This is not valid JSON: {error}") from None
    body = body_of("The body", content)
    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [member for each in members for member in each if type(member) in (dict, list)]
    if level:
        raise too_deep
    return body


def without_nulls(name: str, value: Any) -> Json:
    if not isinstance(value, dict):
        raise checks.invalid(name, "a JSON object", value)
    return {key: each for key, each in value.items() if each is not None}


def body_of(name: str, value: Any) -> Json:
    """JSON has one kind of number, and some encoders write 3 as 3.0."""
    return {
        key: int(each) if isinstance(each, float) and each.is_integer() else each
        for key, each in without_nulls(name, value).items()
    }


def flag(body: Json, name: str, default: bool = False) -> bool:
    return checks.boolean(name, body.get(name, default))
