"""A refusal or a failure, in the words of each protocol."""

import re

from vllm_rocm.engine.dispatcher import EngineDeadError
from vllm_rocm.entrypoints.server.protocols.wire import (
    DONE,
    MESSAGES,
    RESPONSES,
    Json,
    dumps,
    named_event,
)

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
