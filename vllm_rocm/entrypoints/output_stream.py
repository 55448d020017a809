"""One request's outputs on their way to a coroutine."""

import asyncio
from dataclasses import replace

from vllm_rocm.outputs import CompletionOutput, RequestOutput
from vllm_rocm.sampling_params import RequestOutputKind, SamplingParams


class OutputStream:
    """What its reader has yet to take is joined into one output, so a slow one stalls nothing."""

    def __init__(self, request_id: str, prompt: str | None, params: SamplingParams) -> None:
        self.loop = asyncio.get_running_loop()
        self.accepted: asyncio.Future[None] = self.loop.create_future()
        self.output = RequestOutput(request_id, prompt, [], None, [], finished=False)
        self._count, self._cumulative = params.n, params.output_kind is not RequestOutputKind.DELTA
        self._fresh, self._done = asyncio.Event(), False
        self._completions: dict[int, CompletionOutput] = {}
        self._ended: set[int] = set()
        self._error: Exception | None = None

    def take(self, deltas: list[CompletionOutput]) -> None:
        for delta in deltas:
            if (before := self._completions.get(delta.index)) is not None:
                delta.text, delta.token_ids = (
                    before.text + delta.text,
                    before.token_ids + delta.token_ids,
                )
                if before.logprobs is not None:
                    delta.logprobs = before.logprobs + (delta.logprobs or [])
            self._completions[delta.index] = delta
            if delta.finish_reason is not None:
                self._ended.add(delta.index)
        self._fresh.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        if not self.accepted.done():
            self.accepted.set_exception(error)
        self._fresh.set()

    def abort(self) -> None:
        self.take([
            CompletionOutput(index, "", [], finish_reason="abort")
            for index in range(self._count)
            if index not in self._ended
        ])  # fmt: skip
        self.output.finished = True
        if not self.accepted.done():
            self.accepted.set_result(None)

    def __aiter__(self) -> "OutputStream":
        return self

    async def __anext__(self) -> RequestOutput:
        if self._done:
            raise StopAsyncIteration
        await self._fresh.wait()
        self._fresh.clear()
        if self._error is not None and not self.output.finished:
            raise self._error
        completions = [self._completions[index] for index in sorted(self._completions)]
        shown, self._done = replace(self.output, outputs=completions), self.output.finished
        if not self._cumulative:
            self._completions, self.output.prompt_logprobs = {}, None
        return shown
