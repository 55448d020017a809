"""Sends a reply, whole or as a stream of events, for as long as its client stays."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vllm_rocm.entrypoints.server.bodies import error_response, json_response
from vllm_rocm.entrypoints.server.protocols.errors import ApiError
from vllm_rocm.entrypoints.server.protocols.job import Job
from vllm_rocm.entrypoints.server.protocols.wire import Json
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.logger import logger

_BYTES_A_WRITE = 2**18
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Reply(Response, ABC):
    """Its work ends if the client leaves. A failure is an error response, or a stream's event."""

    _failure_events: Callable[[ApiError], str] | None = None

    @abstractmethod
    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sets `_failure_events` once a stream's status has been sent."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _until_disconnect(self._run(scope, receive, send), receive)
            return
        except asyncio.CancelledError:
            error = ApiError(503, "The server shut down before this request had ended")
        except Exception as failure:
            error = _logged(failure)
        if self._failure_events:
            await _send_text(send, [self._failure_events(error)], last=True)
        else:
            await error_response(error, scope)(scope, receive, send)


class PlainReply(Reply):
    """For a route that needs no engine."""

    def __init__(
        self, service: Service, answer_to: Callable[[Service, Json], Json], body: bytes
    ) -> None:
        super().__init__()
        self._read = partial(service.read, answer_to, body)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        await json_response(await self._read())(scope, receive, send)


class JobReply(Reply):
    """Sends its status only once the engine has taken the job."""

    def __init__(self, service: Service, job_class: type[Job], body: bytes) -> None:
        super().__init__()
        self._read = partial(service.read, job_class, body)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = await self._read()
        async with job.running() as streams:
            if not job.is_streamed:
                whole = await job.response(streams)
                length = (b"content-length", b"%d" % sum(map(len, whole)))
                await _send_head(send, [(b"content-type", b"application/json"), length])
                return await _send_text(send, whole, last=True)
            await _send_head(send, _STREAM_HEADERS)
            self._failure_events = job.last_events
            async for chunks in job.chunks(streams):
                await _send_text(send, chunks, last=False)
        await _send_text(send, [job.last_events(None)], last=True)


async def _send_head(send: Send, headers: list[tuple[bytes, bytes]]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [*headers]})


async def send_body(send: Send, body: bytes, *, last: bool) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": not last})


async def _send_text(send: Send, pieces: Iterable[str], *, last: bool) -> None:
    """A long text is never joined: its pieces may stand in it many times."""
    unsent: list[str] = []
    size = 0
    for piece in pieces:
        if size > _BYTES_A_WRITE:
            await send_body(send, "".join(unsent).encode(), last=False)
            await asyncio.sleep(0)  # with a quick reader, sending never waits
            unsent, size = [], 0
        unsent.append(piece)
        size += len(piece)
    await send_body(send, "".join(unsent).encode(), last=last)


def _logged(failure: Exception) -> ApiError:
    if (error := ApiError.of(failure)).status == 500:
        logger.error("A request failed in the server", exc_info=failure)
    return error


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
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
