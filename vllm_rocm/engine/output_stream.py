"""One request's outputs on their way to a coroutine."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm_rocm.outputs import CompletionOutput, RequestOutput, VectorOutput
from vllm_rocm.plan import PACKED_SCORE_BYTES, TokenScore
from vllm_rocm.pooling import VectorParams
from vllm_rocm.sampling_params import RequestOutputKind, SamplingParams


class OutputStream:
    """Gives what is new since the last read as one output, so a slow reader stalls nothing.

    In `logprobs` and `prompt_logprobs`, each position is a packed `TokenScore`.
    """

    def __init__(self, output: RequestOutput, params: SamplingParams) -> None:
        self.loop, self.output = asyncio.get_running_loop(), output
        self.accepted: asyncio.Future[None] = self.loop.create_future()
        self.finished: asyncio.Future[None] = self.loop.create_future()  # read or not
        self._num_outputs = params.n
        self._final_only = params.output_kind is RequestOutputKind.FINAL_ONLY
        self.output_class = VectorOutput if isinstance(params, VectorParams) else CompletionOutput
        self._has_news, self._done = asyncio.Event(), False
        self._unread: dict[int, list[CompletionOutput]] = {}
        self._ended: set[int] = set()
        self._error: Exception | None = None

    def take(self, deltas: list[CompletionOutput]) -> None:
        for delta in deltas:
            unread = self._unread.setdefault(delta.index, [])
            unread.append(delta)
            # Like a binary counter: few objects stay, and no token is copied often.
            while len(unread) > 1 and len(unread[-2].token_ids) <= len(unread[-1].token_ids):
                unread[-2:] = [joined(unread[-2:])]
            if delta.finish_reason is not None:
                self._ended.add(delta.index)
        if self.output.finished:
            self.finished.set_result(None)
        if self.output.finished or not self._final_only:
            self._has_news.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        if not self.accepted.done():
            self.accepted.set_exception(error)
        self._has_news.set()

    def abort(self) -> None:
        self.output.finished = True
        self.take([
            CompletionOutput(index, "", [], finish_reason="abort")
            for index in range(self._num_outputs)
            if index not in self._ended
        ])  # fmt: skip
        if not self.accepted.done():
            self.accepted.set_result(None)

    def __aiter__(self) -> "OutputStream":
        return self

    async def __anext__(self) -> RequestOutput:
        if self._done:
            raise StopAsyncIteration
        await self._has_news.wait()
        self._has_news.clear()
        if self._error is not None and not self.output.finished:
            raise self._error
        completions = [joined(self._unread[index]) for index in sorted(self._unread)]
        shown, self._done = replace(self.output, outputs=completions), self.output.finished
        self._unread, self.output.prompt_logprobs = {}, None
        return shown


def scores_in(positions: Any) -> int:
    """Of packed log-probabilities, or None."""
    return len(positions) * len(positions[-1] or ()) // PACKED_SCORE_BYTES if positions else 0


def unpacked(positions: Any) -> Iterator[Any]:
    """A `TokenScore` for each, but None for a prompt's first token."""
    return (position and TokenScore.unpacked(position) for position in positions)


def joined(deltas: list[CompletionOutput]) -> CompletionOutput:
    if len(deltas) == 1:
        return deltas[0]
    whole = replace(deltas[-1], text="".join(each.text for each in deltas), token_ids=[])
    whole.logprobs = None if deltas[0].logprobs is None else []
    for each in deltas:
        whole.token_ids += each.token_ids
        if whole.logprobs is not None:
            whole.logprobs += each.logprobs or []
    return whole
