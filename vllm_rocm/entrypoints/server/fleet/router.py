"""The routes of a fleet, which pass requests on to its replicas.

One process carries every replica's traffic, so it parses neither bodies nor replies. When it falls
behind, a stream's events pass in fewer and larger pieces, which cost it less.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from urllib.parse import quote

import aiohttp
from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from vllm_rocm.entrypoints.server import prometheus
from vllm_rocm.entrypoints.server.app import app_without_routes
from vllm_rocm.entrypoints.server.bodies import json_response, read_bytes, route_of
from vllm_rocm.entrypoints.server.fleet.placement import Placement
from vllm_rocm.entrypoints.server.protocols.errors import ApiError
from vllm_rocm.entrypoints.server.protocols.pooling import POOLING_JOBS
from vllm_rocm.entrypoints.server.protocols.wire import MESSAGES, RESPONSES, loads
from vllm_rocm.entrypoints.server.replies import Reply, send_body

PROMPT_FIELDS = {
    "/v1/completions": b'"prompt"',
    "/v1/chat/completions": b'"messages"',
    RESPONSES: b'"input"',
    MESSAGES: b'"messages"',  # not its `system`, whose start Claude Code changes every time
}
_PASSED_ON = {
    "POST": (*PROMPT_FIELDS, *POOLING_JOBS, f"{MESSAGES}/count_tokens", "/tokenize", "/detokenize"),
    "GET": ("/v1/models", "/v1/models/{name:path}", "/version", "/tokenizer_info"),
}
_KEPT_HEADERS = ("content-type", "cache-control")
_END_OF_EVENT = b"\n\n"

# Takes a method, a path and a body. Leaving the context aborts the request.
Ask = Callable[[str, str, bytes], AbstractAsyncContextManager[aiohttp.ClientResponse]]


@dataclass(frozen=True)
class Replica:
    url: str
    key: str = field(repr=False)

    @asynccontextmanager
    async def ask(
        self, method: str, path: str, body: bytes, query: str = ""
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """On a connection of its own, since the replica might just be closing an idle one."""
        try:
            async with aiohttp.request(
                method,
                URL(self.url + quote(path), encoded=True),  # or a `..` would leave its route
                params=query,
                data=aiohttp.BytesPayload(body),
                headers={"Authorization": f"Bearer {self.key}"},
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(),  # none: a reply may take any time
            ) as reply:
                yield reply
        except aiohttp.ClientError as error:
            raise ApiError(503, f"A replica stopped answering: {type(error).__name__}") from None


def balanced(replicas: Sequence[Replica]) -> Ask:
    placement = Placement(len(replicas))

    @asynccontextmanager
    async def ask(method: str, path: str, body: bytes) -> AsyncIterator[aiohttp.ClientResponse]:
        with placement.place(_from_prompt_on(path, body)) as index:
            async with replicas[index].ask(method, path, body) as reply:
                yield reply

    return ask


def _from_prompt_on(path: str, body: bytes) -> memoryview:
    """An odd body may mislead this, which costs it no more than a hit in the prefix cache."""
    start = body.find(PROMPT_FIELDS[path]) if path in PROMPT_FIELDS else -1
    return memoryview(b"" if start < 0 else body)[start:]


def build_router(replicas: Sequence[Replica], ask: Ask, death: Future[str]) -> FastAPI:
    app = app_without_routes()

    def check_health() -> None:
        if death.done():
            raise ApiError(503, death.result())

    async def pass_on(request: Request) -> Response:
        body = await read_bytes(request)
        check_health()
        return _Relay(ask(request.method, route_of(request.scope), body))

    for method, paths in _PASSED_ON.items():
        for path in paths:
            app.add_api_route(path, pass_on, methods=[method])

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        check_health()
        return Response()

    async def metrics_of(replica: Replica) -> str:
        async with replica.ask("GET", "/metrics", b"") as reply:
            reply.raise_for_status()
            return await reply.text()

    @app.get("/metrics")
    async def metrics() -> Response:
        check_health()
        pages = await asyncio.gather(*map(metrics_of, replicas))
        text = await asyncio.to_thread(prometheus.joined, pages)
        return Response(text, media_type=prometheus.MEDIA_TYPE)

    @app.get("/load")
    @app.get("/is_sleeping")
    @app.post("/sleep")
    @app.post("/wake_up")
    @app.post("/reset_prefix_cache")
    @app.post("/start_profile")
    @app.post("/stop_profile")
    async def ask_all(request: Request) -> Response:
        async def answer_of(replica: Replica) -> tuple[int, bytes]:
            route, query = route_of(request.scope), request.url.query
            async with replica.ask(request.method, route, b"", query) as reply:
                return reply.status, await reply.read()

        check_health()
        answers = await asyncio.gather(*map(answer_of, replicas))
        status, body = max(answers)  # a refusal, if there is one
        # Of the answers about sleep, the largest is that of a replica that sleeps.
        if (
            status != 200
            or not body
            or route_of(request.scope) in ("/is_sleeping", "/sleep", "/wake_up")
        ):
            return Response(body, status, media_type="application/json" if body else None)
        (name,) = loads(body)
        values = [loads(each)[name] for _, each in answers]
        return json_response({name: all(values) if name == "success" else sum(values)})

    return app


class _Relay(Reply):
    def __init__(self, asking: AbstractAsyncContextManager[aiohttp.ClientResponse]) -> None:
        super().__init__()
        self._asking = asking

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._asking as reply:
            headers = {name: reply.headers[name] for name in _KEPT_HEADERS if name in reply.headers}
            if reply.content_type != "text/event-stream":
                whole = Response(await reply.read(), reply.status, headers)
                return await whole(scope, receive, send)
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": reply.status, "headers": raw})
            count, partial_event = 0, bytearray()
            self._failure_events = lambda error: error.event(route_of(scope), count)
            async for piece in reply.content.iter_any():
                # Only whole events, so that an error's can follow at any time.
                events, end, rest = piece.rpartition(_END_OF_EVENT)
                if end:
                    body, partial_event = bytes(partial_event) + events + end, bytearray()
                    count += body.count(_END_OF_EVENT)
                    await send_body(send, body, last=False)
                partial_event += rest
        await send_body(send, bytes(partial_event), last=True)
