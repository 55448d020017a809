"""What stands between the network and the routes: request ids, the key, and the size of bodies."""

import asyncio
import re
import secrets
import uuid
from collections.abc import Awaitable, Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_rocm.entrypoints.openai import protocol
from vllm_rocm.entrypoints.openai.protocol import MAX_BODY_BYTES, ApiError, Json

_OPEN_PATHS = ("/health", "/metrics")
_PLAIN_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
_SMALL_BODY_BYTES = 2**16


def json_response(content: Json, status: int = 200) -> Response:
    return Response(protocol.dumps(content), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status)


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


async def read_body(request: Request) -> Json:
    too_large = ApiError(413, f"The body is larger than {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    if len(data) <= _SMALL_BODY_BYTES:
        return protocol.loads(bytes(data))
    return await asyncio.to_thread(protocol.loads, bytes(data))


async def until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    """The body must have been read. A client that leaves cancels the work, even a silent one."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = asyncio.ensure_future(work), asyncio.ensure_future(watch())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if not tasks[0].cancelled():
        tasks[0].result()
