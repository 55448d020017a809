"""The routes."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vllm_rocm import checks, envs
from vllm_rocm.engine.dispatcher import EngineDeadError
from vllm_rocm.entrypoints.server import prometheus
from vllm_rocm.entrypoints.server.bodies import error_response, json_response, read_bytes, route_of
from vllm_rocm.entrypoints.server.protocols import tokenization
from vllm_rocm.entrypoints.server.protocols.chat import ChatJob
from vllm_rocm.entrypoints.server.protocols.completions import CompletionJob
from vllm_rocm.entrypoints.server.protocols.errors import ApiError
from vllm_rocm.entrypoints.server.protocols.messages import MessageJob, count_tokens
from vllm_rocm.entrypoints.server.protocols.pooling import POOLING_JOBS
from vllm_rocm.entrypoints.server.protocols.responses import ResponseJob
from vllm_rocm.entrypoints.server.protocols.wire import MESSAGES, RESPONSES
from vllm_rocm.entrypoints.server.replies import JobReply, PlainReply
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.version import __version__


def build_app(service: Service) -> FastAPI:
    app, engine = app_without_routes(), service.engine

    def post(path: str, reply: Callable[..., Response], parse: Callable[..., Any]) -> None:
        async def route(request: Request) -> Response:
            return reply(service, parse, await read_bytes(request))

        app.add_route(path, route, methods=["POST"])

    for job in (CompletionJob, ChatJob, ResponseJob, MessageJob):
        post(job.PATH, JobReply, job)
    for path, pooling_job in POOLING_JOBS.items():
        post(path, JobReply, pooling_job)
    post(f"{MESSAGES}/count_tokens", PlainReply, count_tokens)
    post("/tokenize", PlainReply, tokenization.tokenize)
    post("/detokenize", PlainReply, tokenization.detokenize)

    def card(name: str) -> dict[str, Any]:
        about: dict[str, Any] = {"created": service.started, "max_model_len": engine.max_model_len}
        if adapter := service.adapters.get(name):
            about["parent"] = adapter.base_model_name or service.model_names[0]
        root = getattr(engine.tokenizer, "name_or_path", name)  # benchmarks load it from there
        return {"id": name, "object": "model", "owned_by": "vllm_rocm", "root": root, **about}

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(card, service.model_names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(card(service.check_model({"model": name})))

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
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

    @app.get("/load")
    async def load() -> Response:
        return json_response({"server_load": service.open_requests})

    _add_optional_routes(app, service)
    return app


def _add_optional_routes(app: FastAPI, service: Service) -> None:
    is_dev_mode, variable = envs.read().server_dev_mode, "VLLM_TORCH_PROFILER_DIR"
    may_profile = bool(envs.with_defaults({variable: ""})[variable].strip())

    def need(is_set: bool, setting: str) -> None:
        if not is_set:
            raise ApiError(404, f"This route needs a server started with {setting}")

    @app.get("/tokenizer_info")
    def tokenizer_info() -> Response:
        need(service.options.enable_tokenizer_info_endpoint, "--enable-tokenizer-info-endpoint")
        return Response(tokenization.tokenizer_info(service), media_type="application/json")

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(reset_running_requests: str = "false") -> Response:
        need(is_dev_mode, "VLLM_SERVER_DEV_MODE=1")
        given = reset_running_requests.lower()
        checks.one_of("reset_running_requests", given, ("true", "false", "1", "0"))
        success = await service.engine.reset_prefix_cache(given in ("true", "1"))
        return json_response({"success": success})

    @app.post("/sleep")
    async def sleep(level: str = "1", mode: str = "abort") -> Response:
        need(is_dev_mode, "VLLM_SERVER_DEV_MODE=1")
        checks.one_of("level", level, ("0", "1", "2"))
        await service.engine.sleep(int(level), mode)
        return json_response({"status": "sleeping", "level": int(level)})

    @app.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        need(is_dev_mode, "VLLM_SERVER_DEV_MODE=1")
        tags = request.query_params.getlist("tags") or None
        # After level 2, nothing else could bring a server's weights back.
        is_awake = await service.engine.wake_up(tags, reloads=True)
        return json_response({"status": "awake" if is_awake else "sleeping", "tags": tags})

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        need(is_dev_mode, "VLLM_SERVER_DEV_MODE=1")
        return json_response({"is_sleeping": await service.engine.is_sleeping()})

    @app.post("/start_profile")
    @app.post("/stop_profile")
    async def profile(request: Request) -> Response:
        need(may_profile, variable)
        await service.engine.profile(starts=route_of(request.scope) == "/start_profile")
        return Response()


def app_without_routes() -> FastAPI:
    """It words every failure as its route's protocol does."""
    app = FastAPI(openapi_url=None)

    async def refuse(request: Request, failure: Exception) -> Response:
        if isinstance(failure, HTTPException):
            is_stored = route_of(request.scope).startswith(f"{RESPONSES}/")
            detail = "This server stores no responses" if is_stored else failure.detail
            failure = ApiError(failure.status_code, detail)
        elif isinstance(failure, ClientDisconnect):
            failure = ApiError(400, "The client left before its body had arrived")
        return error_response(ApiError.of(failure), request.scope)

    for kind in (ApiError, ValueError, EngineDeadError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    return app
