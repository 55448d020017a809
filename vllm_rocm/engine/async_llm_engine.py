"""The engine for asyncio programs. It runs in a process of its own."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm_rocm import checks, envs
from vllm_rocm.engine.client import EngineClient
from vllm_rocm.engine.dispatcher import EngineDeadError as EngineDeadError
from vllm_rocm.engine.order import Order
from vllm_rocm.engine.output_stream import joined, scores_in, unpacked
from vllm_rocm.engine.request_builder import LACKING_REQUEST_OPTIONS
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.inputs import PromptType
from vllm_rocm.lora.request import LoRARequest
from vllm_rocm.metrics import Metric
from vllm_rocm.outputs import CompletionOutput, RequestOutput
from vllm_rocm.sampling_params import RequestOutputKind, SamplingParams, checked_copy
from vllm_rocm.text.encoding import encode_within
from vllm_rocm.text.vocabulary import logprobs_at

_QUICK_SCORES = 4096  # that are turned into objects without leaving the event loop


class AsyncLLMEngine:
    def __init__(self, engine_args: EngineArgs) -> None:
        """Returns once the engine is ready."""
        envs.warn_of_unread()
        self._client = EngineClient(engine_args)
        self._unsent: dict[str, object] = {}  # ids whose prompts are still being read

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "AsyncLLMEngine":
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        **options: Any,
    ) -> AsyncIterator[RequestOutput]:
        """Closing or cancelling the generator aborts the request."""
        checks.known_options(options, (), ("trace_headers",), LACKING_REQUEST_OPTIONS)
        if checks.text("request_id", request_id) in self._unsent:
            raise ValueError(f"The request id {request_id!r} is already in use")
        reading = asyncio.to_thread(self._order, prompt, sampling_params, time.time(), priority)
        self._unsent[request_id] = reading
        try:
            order = replace(await reading, lora=lora_request)
        finally:
            # An abort takes the id out, and another request may then have put it in again.
            aborted = self._unsent.get(request_id) is not reading
            if not aborted:
                del self._unsent[request_id]
        if aborted:
            (stream := order.streams([request_id])[0]).abort()
            yield await anext(stream)
            return
        so_far: dict[int, CompletionOutput] = {}
        prompt_logprobs = None
        async with self._client.open([request_id], order) as (stream,):
            async for output in stream:
                await self._describe_scores(output, order.params)
                if order.params.output_kind is RequestOutputKind.CUMULATIVE:
                    for each in output.outputs:
                        before = so_far.get(each.index)
                        so_far[each.index] = joined([before, each]) if before else each
                    output.outputs = [replace(so_far[index]) for index in sorted(so_far)]
                    output.prompt_logprobs = prompt_logprobs = (
                        output.prompt_logprobs or prompt_logprobs
                    )
                yield output

    def _order(self, prompt: Any, params: Any, arrival: float, priority: int) -> Order:
        """Here, on a thread: in the engine's process this would hold up every request."""
        params = checked_copy(params)
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        prompt = self._client.image_prompts.expanded(prompt, add_special_tokens=True)
        if (ids := prompt.get("prompt_token_ids")) is None:
            text, max_len = checks.text("prompt", prompt.get("prompt")), self._client.max_model_len
            ids = encode_within(self._require_tokenizer(), text, max_len, add_special_tokens=True)
        tokenized = {**prompt, "prompt_token_ids": checks.items("prompt_token_ids", ids)}
        return Order([tokenized], params, arrival, priority)

    async def _describe_scores(self, output: RequestOutput, params: SamplingParams) -> None:
        vocabulary = self._client.vocabulary if params.detokenize else None
        scored: list[tuple[list[int], Any]] = [(o.token_ids, o.logprobs) for o in output.outputs]
        scored.append((output.prompt_token_ids, output.prompt_logprobs))

        def describe() -> None:
            for tokens, scores in scored:
                for at, score in enumerate(unpacked(scores or ())):
                    scores[at] = score and logprobs_at(tokens[at], score, vocabulary)

        if sum(scores_in(scores) for _, scores in scored) > _QUICK_SCORES:
            await asyncio.to_thread(describe)
        else:
            describe()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Its generator ends with the finish reason `abort`. Unknown ids are passed over."""
        ids = {request_id} if isinstance(request_id, str) else set(request_id)
        for each in ids & self._unsent.keys():
            del self._unsent[each]
        self._client.abort(ids)

    async def get_tokenizer(self) -> Any:
        return self._require_tokenizer()

    def _require_tokenizer(self) -> Any:
        if self._client.tokenizer is None:
            raise ValueError("With skip_tokenizer_init there is no tokenizer")
        return self._client.tokenizer

    async def get_metrics(self) -> list[Metric]:
        return await self._client.get_metrics()

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        return await self._client.reset_prefix_cache(reset_running_requests)

    async def reset_encoder_cache(self) -> None:
        await self._client.call("control.call", "forget_images")

    reset_mm_cache = reset_encoder_cache

    async def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Each worker's result of one of its methods, or of a function that gets the worker."""
        limit = None if timeout is None else checks.number("timeout", timeout, 0, 1e6)
        call = self._client.call("control.collective_rpc", method, None, args, kwargs)
        return list(await asyncio.wait_for(call, limit))

    async def sleep(
        self, level: int = 1, mode: str = "abort", reset_connector: bool = True
    ) -> None:
        """Requests that come meanwhile wait for `wake_up`."""
        await self._client.sleep(level, mode)

    async def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        return await self._client.wake_up(tags)

    async def is_sleeping(self) -> bool:
        return await self._client.is_sleeping()

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        await self.sleep(0, mode)
        if clear_cache:
            await self.reset_prefix_cache(reset_running_requests=True)

    async def resume_generation(self) -> None:
        await self.wake_up(["scheduling"])

    @property
    def errored(self) -> bool:
        return self._client.death.done()

    async def check_health(self) -> None:
        self._client.check_health()

    def shutdown(self) -> None:
        """Open requests raise `EngineDeadError`. Dropping the engine does the same."""
        self._client.shutdown()
