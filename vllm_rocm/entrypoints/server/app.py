"""The routes."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vllm_rocm.engine.async_llm_engine import EngineDeadError
from vllm_rocm.entrypoints.server import prometheus
from vllm_rocm.entrypoints.server.bodies import error_response, json_response, read_bytes
from vllm_rocm.entrypoints.server.generation import Answer, Generation
from vllm_rocm.entrypoints.server.protocols import tokenization
from vllm_rocm.entrypoints.server.protocols.chat import ChatJob
from vllm_rocm.entrypoints.server.protocols.completions import CompletionJob
from vllm_rocm.entrypoints.server.protocols.wire import ApiError
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.version import __version__


def build_app(service: Service) -> FastAPI:
    app, engine = app_without_routes(), service.engine

    def post(path: str, reply: Callable[..., Response], parse: Callable[..., Any]) -> None:
        async def route(request: Request) -> Response:
            return reply(service, parse, await read_bytes(request))

        app.add_route(path, route, methods=["POST"])

    post("/v1/completions", Generation, CompletionJob)
    post("/v1/chat/completions", Generation, ChatJob)
    post("/tokenize", Answer, tokenization.tokenize)
    post("/detokenize", Answer, tokenization.detokenize)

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
        engine.check_health()
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus.exposition(await engine.get_metrics())
        return Response(text, media_type=prometheus.MEDIA_TYPE)

    return app


def app_without_routes() -> FastAPI:
    """It words every failure as OpenAI does."""
    app = FastAPI(openapi_url=None)

    async def refuse(request: Request, failure: Exception) -> Response:
        if isinstance(failure, HTTPException):
            failure = ApiError(failure.status_code, failure.detail)
        elif isinstance(failure, ClientDisconnect):
            failure = ApiError(400, "The client left before its body had arrived")
        return error_response(ApiError.of(failure))

    for kind in (ApiError, ValueError, EngineDeadError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    return app
