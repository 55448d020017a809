"""One request to generate: its checks, its turn on the engine, and its reply."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from random import Random
from typing import ClassVar

from vllm_rocm import checks
from vllm_rocm.engine.messages import Order
from vllm_rocm.engine.output_stream import OutputStream, scores_in
from vllm_rocm.engine.request_builder import checked_salt
from vllm_rocm.entrypoints.server.protocols.long_lists import LongList, Pieces, pieces_of
from vllm_rocm.entrypoints.server.protocols.scores import ScoreWording
from vllm_rocm.entrypoints.server.protocols.wire import ApiError, Json, flag, without_nulls
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.outputs import RequestOutput, SpecDecodeMetrics
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text.encoding import too_long
from vllm_rocm.text.reply_form import ReplyForm

# They would change the reply. Those that SamplingParams has, it refuses itself.
_LACKING_FIELDS = (
    *("prompt_embeds", "return_weight_versions", "return_token_offsets"),
    *("audio", "web_search_options"),
)
_MAX_ID_CHARACTERS = 256
_QUICK_ITEMS = 4096  # tokens, scores and characters that are worded without leaving the event loop


class Job(ABC):
    """A checked request to generate. Subclasses say how its outputs are worded."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    LACKING_FIELDS: ClassVar[tuple[str, ...]]
    params: SamplingParams
    _order: Order

    def __init__(self, service: Service, body: Json) -> None:
        lacking = (*self.LACKING_FIELDS, *_LACKING_FIELDS)
        if refused := [name for name in lacking if body.get(name)]:
            raise ValueError(f"This route does not support {' or '.join(refused)}")
        self._service, self._name, self._arrival = service, uuid.uuid4().hex, time.time()
        shown_id = checks.text("request_id", body.get("request_id") or self._name)
        if len(shown_id) > _MAX_ID_CHARACTERS:
            raise checks.invalid("request_id", f"{_MAX_ID_CHARACTERS} characters or less", shown_id)
        self._common_fields = {
            "id": f"{self.ID_PREFIX}-{shown_id}",
            "created": int(self._arrival),
            "model": service.check_model(body),
        }
        self.is_streamed, self._returns_ids = flag(body, "stream"), flag(body, "return_token_ids")
        self._priority = checks.integer("priority", body.get("priority", 0))
        self._salt = checked_salt(body.get("cache_salt"))
        self._kv_transfer_params = body.get("kv_transfer_params")
        self._scores = ScoreWording(service.vocabulary, flag(body, "return_tokens_as_token_ids"))
        self._first_fields: Json = {}  # for the whole response, or a stream's first chunk
        self._last_fields: Json = {}  # for the whole response, or a stream's chunk of usage
        self._drafts: dict[tuple[int, int], tuple[int, ...]] = {}  # by prompt and sample
        self._usage_options = without_nulls("stream_options", body.get("stream_options", {}))
        self._prompt_tokens = self._cached_tokens = self._made_tokens = 0
        self._shows_tokens, self._repeats_prompt = True, self._returns_ids
        self.is_cut_by_context = False  # a larger one would have let a choice go on
        for name in ("include_usage", "continuous_usage_stats"):
            flag(self._usage_options, name)

    def _make_order(
        self, prompts: list[Json], options: Json, max_tokens: object, form: ReplyForm
    ) -> None:
        """`max_tokens` is the caller's, which must fit. A default just ends with the context."""
        limit = self._service.engine.max_model_len
        longest = max(len(each["prompt_token_ids"]) for each in prompts)
        needed = None if max_tokens is None else checks.integer("max_tokens", max_tokens, 1)
        if longest + (needed or 1) > limit:
            raise ApiError(
                400,
                f"{too_long(limit)} {longest} and the output needs {needed or 'at least 1'}",
                "max_tokens" if needed and longest < limit else "prompt",
            )
        prompts = [prompt | {"cache_salt": self._salt} for prompt in prompts]
        if len(prompts) == 1:  # they name the KV of one prompt
            prompts[0]["kv_transfer_params"] = self._kv_transfer_params
        options = options | {"max_tokens": needed or options["max_tokens"]}
        self.params = SamplingParams(**options)
        self._order = Order(prompts, self.params, self._arrival, self._priority, form)

    def running(
        self, seeds: Random | None = None
    ) -> AbstractAsyncContextManager[list[OutputStream]]:
        """If the request has no seed, each prompt draws one from `seeds`, or else the engine's."""
        drawn = [None if seeds is None else seeds.getrandbits(64) for _ in self._order.prompts]
        return self._service.running(self._name, replace(self._order, seeds=drawn))

    @abstractmethod
    def _choices(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        """For a whole response or, if it streams, one for each chunk."""

    async def response(self, streams: list[OutputStream]) -> Pieces:
        choices: dict[int, Pieces] = {}
        async for some in self._worded(streams, lambda choice: choice):
            choices.update(some)
        in_order = LongList([choices[index] for index in sorted(choices)])
        whole = self._common_fields | {"object": self.OBJECT, "choices": in_order}
        return pieces_of(whole | self._first_fields | self._summary())

    async def chunks(self, streams: list[OutputStream]) -> AsyncIterator[list[Pieces]]:
        """Those that are ready together come together."""
        head = self._common_fields | {"object": self.CHUNK_OBJECT}
        wants_usage = self._usage_options.get("include_usage")
        usage_in_each = wants_usage and self._usage_options.get("continuous_usage_stats")

        def chunk(choice: Json) -> Json:
            usage = {"usage": self._usage() if usage_in_each else None} if wants_usage else {}
            once, self._first_fields = self._first_fields, {}
            return {**head, "choices": [choice], **usage, **once}

        async for some in self._worded(streams, chunk):
            yield [pieces for _, pieces in some]
        if wants_usage:
            yield [pieces_of(head | {"choices": []} | self._summary())]

    async def _worded(
        self, streams: list[OutputStream], wrap: Callable[[Json], Json]
    ) -> AsyncIterator[list[tuple[int, Pieces]]]:
        """Choices with their indices. Long ones are made on a thread, and only as they are read."""
        # One prompt after the other: the later ones' outputs wait, joined, in their streams.
        for index, stream in enumerate(streams):
            is_first = True
            async for output in stream:
                self._take_account_of(index, output, is_first)
                made = ((c["index"], pieces_of(wrap(c))) for c in self._choices(index, output))
                if self._items_in(output, is_first) > _QUICK_ITEMS:
                    while choice := await self._service.write(partial(next, made, None)):
                        yield [choice]
                elif ready := list(made):
                    yield ready
                is_first = False
            await asyncio.sleep(0)  # the next may be ready too, and so would never wait

    def _items_in(self, output: RequestOutput, is_first: bool) -> int:
        """A prompt's part is made with its first output. Later choices share that text."""
        count = len(output.prompt_token_ids) * (is_first and self._repeats_prompt)
        for scores in (output.prompt_logprobs, *(each.logprobs for each in output.outputs)):
            count += scores_in(scores)
        return count + sum(len(each.text) + len(each.token_ids) for each in output.outputs)

    def _take_account_of(self, index: int, output: RequestOutput, is_first: bool) -> None:
        room = self._service.engine.max_model_len - len(output.prompt_token_ids)
        wants_more = self.params.max_tokens is None or self.params.max_tokens > room
        for each in output.outputs:
            self.is_cut_by_context |= wants_more and each.finish_reason == "length"
            if each.finish_reason == "error":
                raise ApiError(400, str(each.stop_reason))  # asking again would not help
            if each.spec_decode_metrics is not None:
                self._drafts[index, each.index] = each.spec_decode_metrics.acceptance_histogram
            self._made_tokens += len(each.token_ids) * self._shows_tokens
        if output.kv_transfer_params is not None:
            self._last_fields["kv_transfer_params"] = output.kv_transfer_params
        if is_first:
            self._prompt_tokens += len(output.prompt_token_ids)
            self._cached_tokens += output.num_cached_tokens

    def _summary(self) -> Json:
        if self._drafts:
            total = SpecDecodeMetrics(tuple(map(sum, zip(*self._drafts.values(), strict=True))))
            self._last_fields["metrics"] = {"speculative_decoding": total.to_dict()}
        return {"usage": self._usage(), **self._last_fields}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._made_tokens,
            "total_tokens": self._prompt_tokens + self._made_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
