"""Which replica a request goes to. The router is called directly, and its replicas are mocks."""

import asyncio
import json
from collections import Counter
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager
from types import SimpleNamespace

import httpx

from tests.support.servers import events_in
from vllm_rocm.entrypoints.server.app import build_app
from vllm_rocm.entrypoints.server.fleet import placement
from vllm_rocm.entrypoints.server.fleet.placement import Placement
from vllm_rocm.entrypoints.server.fleet.router import balanced, build_router
from vllm_rocm.entrypoints.server.protocols.errors import ApiError

SYSTEM = b"You are a careful assistant. " * 40


def placed(where, prompt):
    with where.place(prompt) as index:
        return index


def test_unlike_prompts_take_turns_and_each_returns_to_its_replica():
    where, prompts = Placement(8), [bytes([letter]) * 70 for letter in range(16)]
    assert [placed(where, each) for each in prompts] == [*range(8)] * 2
    assert [placed(where, each + b"?" * 5000) for each in prompts[::-1]] == [*range(8)][::-1] * 2


def test_one_system_prompt_spreads_over_eight_replicas_and_conversations_stay():
    where, talks = Placement(8), [SYSTEM + b"%03d" % number * 100 for number in range(256)]
    with ExitStack() as running:
        homes = [running.enter_context(where.place(each)) for each in talks]
    assert Counter(homes) == dict.fromkeys(range(8), 32)
    assert [placed(where, each + b"and then?" * 50) for each in talks] == homes


def test_what_is_remembered_is_bounded(monkeypatch):
    monkeypatch.setattr(placement, "_REMEMBERED_BEGINNINGS", 200)
    where = Placement(1)
    placed(where, bytes(2**24))
    assert len(where._records[0].seen) < 200
    for number in range(50):
        placed(where, b"%d" % number + SYSTEM)
    assert len(where._records[0].seen) == 200


def test_only_the_prompt_or_the_messages_decide():
    @asynccontextmanager
    async def answer(index):
        yield index

    ask = balanced([SimpleNamespace(ask=lambda *_, at=at: answer(at)) for at in range(4)])

    async def replica_of(path, **body):
        async with ask("POST", path, json.dumps(body).encode()) as index:
            return index

    fields = {"/v1/completions": "prompt", "/v1/responses": "input"}
    fields |= dict.fromkeys(("/v1/chat/completions", "/v1/messages"), "messages")
    for path, field in fields.items():
        first, alike, unlike = (
            asyncio.run(replica_of(path, user=user * 99, **{field: text * 99}))
            for user, text in ("ax", "bx", "ay")
        )
        assert first == alike != unlike


def test_the_router_has_exactly_the_routes_of_a_server():
    apps = build_router([], None, Future()), build_app(SimpleNamespace(engine=None))
    ours, theirs = ({(each.path, *each.methods) for each in app.routes} for app in apps)
    assert ours == theirs


def broken_stream(path):
    async def pieces():
        for piece in (b"data: 1\n", b"\ndata: 2\n\nda", b"ta: 3\n\ndata: {"):
            yield piece
        raise ApiError(503, "gone")

    @asynccontextmanager
    async def ask(*_):
        content = SimpleNamespace(iter_any=pieces)
        yield SimpleNamespace(
            status=200, headers={}, content_type="text/event-stream", content=content
        )

    async def post():
        transport = httpx.ASGITransport(build_router([], ask, Future()))
        async with httpx.AsyncClient(transport=transport) as http:
            return (await http.post(f"http://localhost{path}")).text

    return asyncio.run(post())


def test_a_stream_that_breaks_within_an_event_ends_with_a_whole_error():
    *events, last = events_in(broken_stream("/v1/completions"))
    assert (events, last["error"]["message"]) == ([1, 2, 3], "gone")


def test_that_error_is_in_the_words_of_the_streams_protocol():
    (message,), (response,) = (
        events_in(broken_stream(path).removeprefix("data: 1\n\ndata: 2\n\ndata: 3\n\n"))
        for path in ("/v1/messages", "/v1/responses")
    )
    assert message == {"type": "error", "error": {"type": "api_error", "message": "gone"}}
    assert (response["type"], response["message"]) == ("error", "gone")
    assert response["sequence_number"] == 3
