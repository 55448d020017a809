"""What stands between the network and the routes: request ids and the key."""

import re
import secrets
import uuid
from collections.abc import Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_rocm.entrypoints.openai.bodies import error_response
from vllm_rocm.entrypoints.openai.protocol import ApiError

_OPEN_PATHS = ("/health", "/metrics")
_PLAIN_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)


class Guard:
    """Plain ASGI: Starlette's own kind of middleware would hide disconnects from the routes."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        app = self._app
        if self._keys and scope["path"] not in _OPEN_PATHS and not self._has_key(headers):
            app = error_response(ApiError(401, "The API key is missing or wrong"))
        await app(scope, receive, send_with_id)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        matches = [secrets.compare_digest(token.encode("latin-1"), key) for key in self._keys]
        return scheme.lower() == "bearer" and any(matches)
