"""JSON bodies, from requests and into responses."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from vllm_rocm.entrypoints.server.protocols import wire
from vllm_rocm.entrypoints.server.protocols.errors import ApiError
from vllm_rocm.entrypoints.server.protocols.wire import MAX_BODY_BYTES, Json


def json_response(content: Json, status: int = 200) -> Response:
    return Response(wire.dumps(content), status, media_type="application/json")


def error_response(error: ApiError, scope: Scope) -> Response:
    return json_response(error.body_at(route_of(scope)), error.status)


def route_of(scope: Scope) -> str:
    """The path, without `--root-path`."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


async def read_bytes(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is larger than {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    return bytes(data)
