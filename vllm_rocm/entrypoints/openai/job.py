"""One request to generate: its checks, its turn on the engine, and its reply."""

import asyncio
import copy
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict
from random import Random
from typing import Any, ClassVar

from vllm_rocm import checks
from vllm_rocm.entrypoints.openai.protocol import (
    ApiError,
    Json,
    dumps,
    finite,
    flag,
    with_member,
    without_nulls,
)
from vllm_rocm.entrypoints.openai.service import Service
from vllm_rocm.entrypoints.output_stream import OutputStream
from vllm_rocm.logprobs import Logprob
from vllm_rocm.outputs import RequestOutput, SpecDecodeMetrics
from vllm_rocm.sampling_params import SamplingParams


class Job(ABC):
    """A checked request to generate. Subclasses say how its outputs are worded."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    prompts: list[Json]
    params: SamplingParams

    def __init__(self, service: Service, body: Json) -> None:
        self._service, self.id = service, f"{self.ID_PREFIX}-{uuid.uuid4().hex}"
        self._head = {
            "id": self.id,
            "created": int(time.time()),
            "model": service.check_model(body),
        }
        self.streams, self.priority = (
            flag(body, "stream"),
            checks.integer("priority", body.get("priority", 0)),
        )
        self._salt, self._transfer = body.get("cache_salt"), body.get("kv_transfer_params")
        self._tail: Json = {}
        self._drafts: dict[tuple[int, int], tuple[int, ...]] = {}  # by prompt and sample
        self._usage_options = without_nulls("stream_options", body.get("stream_options", {}))
        self._counts: dict[str, tuple[int, int, int]] = {}  # prompt, cached and generated tokens
        self._shows_tokens = True
        for name in ("include_usage", "continuous_usage_stats"):
            flag(self._usage_options, name)

    def _settle(self, prompts: list[Json], options: Json, max_tokens: Any) -> None:
        """`max_tokens` is the caller's, which must fit. A default just ends with the context."""
        limit, longest = (
            self._service.engine.max_model_len,
            max(len(p["prompt_token_ids"]) for p in prompts),
        )
        if max_tokens is not None:
            options = options | {"max_tokens": checks.integer("max_tokens", max_tokens, 1)}
        if longest + (max_tokens or 1) > limit:
            raise ApiError(
                400,
                f"This model's maximum context length is {limit} tokens, but the prompt has "
                f"{longest} and the output needs {max_tokens or 'at least 1'}",
                "max_tokens" if max_tokens and longest < limit else "prompt",
            )
        self.prompts = [prompt | {"cache_salt": self._salt} for prompt in prompts]
        if len(prompts) == 1:  # they name the KV of one prompt
            self.prompts[0]["kv_transfer_params"] = self._transfer
        self.params = SamplingParams(**options)

    def running(
        self, seeds: Random | None = None
    ) -> AbstractAsyncContextManager[list[OutputStream]]:
        """If the request has no seed, each prompt draws one from `seeds`, or else the engine's."""
        settings = [self.params for _ in self.prompts]
        if seeds is not None and self.params.seed is None:
            settings = [copy.copy(each) for each in settings]
            for each in settings:
                each.seed = seeds.getrandbits(64)
        return self._service.running(self.id, self.prompts, settings, self.priority)

    @abstractmethod
    def _choices(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        """For a whole response or, if it streams, one for each chunk."""

    async def response(self, streams: list[OutputStream]) -> str:
        """As JSON text. Log-probabilities can make it long, so streams get their turns."""
        choices: dict[int, str] = {}
        async for index, output in self._outputs(streams):
            if self.params.logprobs is None and self.params.prompt_logprobs is None:
                choices |= self._choice_texts(index, output)
            else:
                choices |= await asyncio.to_thread(self._choice_texts, index, output)
        rest = self._head | {"object": self.OBJECT} | self._summary()
        return with_member(rest, "choices", f"[{','.join(choices[i] for i in sorted(choices))}]")

    def _choice_texts(self, prompt_index: int, output: RequestOutput) -> dict[int, str]:
        return {choice["index"]: dumps(choice) for choice in self._choices(prompt_index, output)}

    async def chunks(self, streams: list[OutputStream]) -> AsyncIterator[list[Json]]:
        """Those that are ready together come together."""
        head, wants_usage = (
            self._head | {"object": self.CHUNK_OBJECT},
            self._usage_options.get("include_usage"),
        )
        always = wants_usage and self._usage_options.get("continuous_usage_stats")
        async for index, output in self._outputs(streams):
            usage = {"usage": self._usage() if always else None} if wants_usage else {}
            yield [
                {**head, "choices": [choice], **usage} for choice in self._choices(index, output)
            ]
        if wants_usage:
            yield [head | {"choices": []} | self._summary()]

    async def _outputs(
        self, streams: list[OutputStream]
    ) -> AsyncIterator[tuple[int, RequestOutput]]:
        # One prompt after the other: the later ones' outputs wait, joined, in their streams.
        for index, stream in enumerate(streams):
            async for output in stream:
                for each in output.outputs:
                    if each.finish_reason == "error":
                        raise ApiError(400, str(each.stop_reason))  # asking again would not help
                    if each.spec_decode_metrics is not None:
                        self._drafts[index, each.index] = (
                            each.spec_decode_metrics.acceptance_histogram
                        )
                if output.kv_transfer_params is not None:
                    self._tail["kv_transfer_params"] = output.kv_transfer_params
                made = self._counts.get(output.request_id, (0, 0, 0))[2]
                made += sum(len(each.token_ids) for each in output.outputs) * self._shows_tokens
                counts = (len(output.prompt_token_ids), output.num_cached_tokens, made)
                self._counts[output.request_id] = counts
                yield index, output

    def _summary(self) -> Json:
        if self._drafts:
            total = SpecDecodeMetrics(tuple(map(sum, zip(*self._drafts.values(), strict=True))))
            self._tail["metrics"] = {"speculative_decoding": total.to_dict()}
        return {"usage": self._usage(), **self._tail}

    def _usage(self) -> Json:
        prompt, cached, made = map(sum, zip(*self._counts.values(), strict=True))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def prompt_logprobs(output: RequestOutput) -> Json:
    """vLLM's own field."""
    if output.prompt_logprobs is None:
        return {}

    def plain(place: dict[int, Logprob]) -> dict[int, Json]:
        return {token: asdict(p) | {"logprob": finite(p.logprob)} for token, p in place.items()}

    return {"prompt_logprobs": [None if p is None else plain(p) for p in output.prompt_logprobs]}
