"""What every route shares: limits, errors, and JSON in and out."""

import json
import re
from collections.abc import Callable
from typing import Any

from vllm_rocm import checks, text_files
from vllm_rocm.engine.dispatcher import EngineDeadError

MAX_BODY_BYTES = 2**25  # agents keep their screenshots within Anthropic's 32 MB
MAX_NESTING = 100
MAX_COMMAS, MAX_BRACKETS = 1_200_000, 2**18  # nothing else runs while their values are parsed
MAX_CHOICES = 128  # n, best_of and the beam width
Json = dict[str, Any]
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
DONE = "data: [DONE]\n\n"

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_ANTHROPIC_ERROR_TYPES = _ERROR_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}
_TOO_LONG = re.compile(r"The maximum context length is (\d+) \D+(\d+)( characters| messages)?")


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    @staticmethod
    def of(error: Exception) -> "ApiError":
        """A ValueError is the caller's mistake, everywhere in this package."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, EngineDeadError):
            return ApiError(503, str(error))
        return ApiError(400 if isinstance(error, ValueError) else 500, str(error) or repr(error))

    @property
    def body(self) -> Json:
        kind = _ERROR_TYPES.get(min(self.status, 500), "invalid_request_error")
        message = str(self).encode(errors="backslashreplace").decode()  # it may quote the caller
        return {
            "error": {"message": message, "type": kind, "param": self.param, "code": self.status}
        }

    def body_at(self, path: str) -> Json:
        """In the words of that route's protocol."""
        if not path.startswith(MESSAGES):
            return self.body
        kind = _ANTHROPIC_ERROR_TYPES.get(min(self.status, 500), "invalid_request_error")
        message = self.body["error"]["message"]
        if found := _TOO_LONG.match(message):  # at these words, Claude Code compacts its history
            counts = f"{found[2]} tokens > {int(found[1]) - 1} maximum"
            message = f"prompt is too long: {message if found[3] else counts}"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def event(self, path: str, sequence_number: int = 0) -> str:
        """What ends a stream of that route."""
        body = self.body_at(path)
        if path == RESPONSES:  # its type is flat, but clients raise only for the nested form
            flat = {"type": "error", "code": body["error"]["type"]}
            body = body["error"] | flat | {"sequence_number": sequence_number, **body}
        return named_event(body) if "type" in body else f"data: {dumps(body)}\n\n{DONE}"


def named_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {dumps(event)}\n\n"


def dumps(content: Any, default: Callable[[Any], Any] | None = None) -> str:
    return json.dumps(content, allow_nan=False, separators=(",", ":"), default=default)


def with_member(content: Json, name: str, text: str) -> str:
    """An object that is not empty, and one more member, which is JSON text already."""
    return f"{dumps(content)[:-1]},{dumps(name)}:{text}}}"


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


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if logprob > -9999.0 else -9999.0
