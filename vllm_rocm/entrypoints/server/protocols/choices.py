"""Replies that are lists of choices, as those of completions and chat are."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import ClassVar

from vllm_rocm.engine.output_stream import OutputStream, scores_in
from vllm_rocm.entrypoints.server.protocols.job import QUICK_ITEMS, Job
from vllm_rocm.entrypoints.server.protocols.long_lists import LongList, Pieces, pieces_of
from vllm_rocm.entrypoints.server.protocols.scores import ScoreWording
from vllm_rocm.entrypoints.server.protocols.wire import Json, flag, without_nulls
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.outputs import RequestOutput, SpecDecodeMetrics


class ChoiceJob(Job):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, service: Service, body: Json) -> None:
        super().__init__(service, body)
        self._common_fields = {
            "id": f"{self.ID_PREFIX}-{self._id}",
            "created": int(self._arrival),
            "model": self._model,
        }
        self._repeats_prompt = self._returns_ids = flag(body, "return_token_ids")
        self._scores = ScoreWording(service.vocabulary, flag(body, "return_tokens_as_token_ids"))
        self._first_fields: Json = {}  # for the whole response, or a stream's first chunk
        self._usage_options = without_nulls("stream_options", body.get("stream_options", {}))
        for name in ("include_usage", "continuous_usage_stats"):
            flag(self._usage_options, name)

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

    async def chunks(self, streams: list[OutputStream]) -> AsyncIterator[Pieces]:
        head = self._common_fields | {"object": self.CHUNK_OBJECT}
        wants_usage = self._usage_options.get("include_usage")
        usage_in_each = wants_usage and self._usage_options.get("continuous_usage_stats")

        def chunk(choice: Json) -> Json:
            usage = {"usage": self._usage() if usage_in_each else None} if wants_usage else {}
            once, self._first_fields = self._first_fields, {}
            return {**head, "choices": [choice], **usage, **once}

        async for some in self._worded(streams, chunk):
            yield [piece for _, pieces in some for piece in ("data: ", *pieces, "\n\n")]
        if wants_usage:
            yield ["data: ", *pieces_of(head | {"choices": []} | self._summary()), "\n\n"]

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
                if self._items_in(output, is_first) > QUICK_ITEMS:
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
