"""The routes."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from vllm_rocm.entrypoints.async_engine import EngineDeadError
from vllm_rocm.entrypoints.openai import guards, prometheus, tokenization
from vllm_rocm.entrypoints.openai.chat import ChatJob
from vllm_rocm.entrypoints.openai.completions import CompletionJob
from vllm_rocm.entrypoints.openai.guards import error_response, json_response, read_body
from vllm_rocm.entrypoints.openai.job import Job
from vllm_rocm.entrypoints.openai.protocol import ApiError, dumps
from vllm_rocm.entrypoints.openai.service import Service
from vllm_rocm.logger import logger
from vllm_rocm.version import __version__

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class _Generation(Response):
    """Sends its status only once the engine has taken the job, and ends it if the client leaves."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job, self._streaming = job, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await guards.until_disconnect(self._run(scope, receive, send), receive)
            return
        except asyncio.CancelledError:
            error = ApiError(503, "The server shut down before this request had ended")
        except Exception as failure:
            error = _logged(failure)
        if self._streaming:
            await _send_events(send, [dumps(error.body), "[DONE]"], last=True)
        else:
            await error_response(error)(scope, receive, send)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._job.running() as streams:
            if not self._job.streams:
                answer = Response(await self._job.response(streams), media_type="application/json")
                return await answer(scope, receive, send)
            await send(
                {"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]}
            )
            self._streaming = True
            async for chunks in self._job.chunks(streams):
                if chunks:
                    await _send_events(send, list(map(dumps, chunks)))
        await _send_events(send, ["[DONE]"], last=True)


async def _send_events(send: Send, events: list[str], *, last: bool = False) -> None:
    body = "".join(f"data: {event}\n\n" for event in events).encode()
    await send({"type": "http.response.body", "body": body, "more_body": not last})


def _logged(failure: Exception) -> ApiError:
    if (error := ApiError.of(failure)).status == 500:
        logger.error("A request failed in the server", exc_info=failure)
    return error


def build_app(service: Service, keys: Sequence[str], cors: Mapping[str, Any]) -> FastAPI:
    app, engine = FastAPI(openapi_url=None), service.engine

    def post(path: str, answer: Callable[[Any], Response], reader: Callable[..., Any]) -> None:
        async def route(request: Request) -> Response:
            return answer(await service.read(reader, await read_body(request)))

        app.add_route(path, route, methods=["POST"])

    post("/v1/completions", _Generation, CompletionJob)
    post("/v1/chat/completions", _Generation, ChatJob)
    post("/tokenize", json_response, tokenization.tokenize)
    post("/detokenize", json_response, tokenization.detokenize)

    def card(name: str) -> dict[str, Any]:
        about = {"created": service.started, "max_model_len": engine.max_model_len}
        return {"id": name, "object": "model", "owned_by": "vllm_rocm", **about}

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response(
            {"object": "list", "data": list(map(card, service.options.model_names))}
        )

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(card(service.check_model({"model": name})))

    @app.get("/health")
    async def health() -> Response:
        await engine.check_health()
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus.exposition(await engine.get_metrics())
        return Response(text, media_type=prometheus.MEDIA_TYPE)

    async def refuse(request: Request, failure: Exception) -> Response:
        if isinstance(failure, HTTPException):
            failure = ApiError(failure.status_code, failure.detail)
        elif isinstance(failure, ClientDisconnect):
            failure = ApiError(400, "The client left before its body had arrived")
        return error_response(ApiError.of(failure))

    for kind in (ApiError, ValueError, EngineDeadError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(guards.Guard, keys=keys)
    app.add_middleware(CORSMiddleware, expose_headers=["x-request-id"], **cors)  # the outer one
    return app
