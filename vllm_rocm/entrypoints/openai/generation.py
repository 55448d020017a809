"""Sends a job's reply, whole or as a stream of events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vllm_rocm.entrypoints.openai.bodies import error_response
from vllm_rocm.entrypoints.openai.job import Job
from vllm_rocm.entrypoints.openai.protocol import ApiError, dumps
from vllm_rocm.logger import logger

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Reply(Response, ABC):
    """Its work ends if the client leaves. A failure is an error response, or a stream's event."""

    _streaming = False

    @abstractmethod
    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sets `_streaming` once a stream's status has been sent."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _until_disconnect(self._run(scope, receive, send), receive)
            return
        except asyncio.CancelledError:
            error = ApiError(503, "The server shut down before this request had ended")
        except Exception as failure:
            error = _logged(failure)
        if self._streaming:
            await _send_events(send, [dumps(error.body), "[DONE]"], last=True)
        else:
            await error_response(error)(scope, receive, send)


class Generation(Reply):
    """Sends its status only once the engine has taken the job."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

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
