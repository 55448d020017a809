"""Replies that are a row of thoughts, texts and calls, as those of responses and messages are.

A whole reply is what its stream's events add up to: they are made for it too, and not sent.
"""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

from vllm_rocm.engine.output_stream import OutputStream
from vllm_rocm.entrypoints.server.protocols.errors import ApiError
from vllm_rocm.entrypoints.server.protocols.job import QUICK_ITEMS, Job
from vllm_rocm.entrypoints.server.protocols.long_lists import Pieces
from vllm_rocm.entrypoints.server.protocols.sampling import sampling_options
from vllm_rocm.entrypoints.server.protocols.turn import Turn, new_call_id
from vllm_rocm.entrypoints.server.protocols.wire import Json, dumps, named_event
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.outputs import CompletionOutput
from vllm_rocm.text.encoding import encode

SCORE_FIELDS = ("logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids")


@dataclass
class Block:
    index: int
    kind: str  # reasoning, content or call
    name: str = ""  # of a call, whose text is its arguments
    id: str = field(default_factory=new_call_id)
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockJob(Job):
    """Subclasses give the events for each moment of a reply."""

    def _take_turn(self, service: Service, chat: Json, max_tokens: int | None) -> None:
        """`chat` is a chat completion's body. Agents ask for more tokens than most contexts hold,
        so here a reply just ends with the context."""
        options = {"max_tokens": None} | sampling_options(chat, service.engine.sampling_defaults)
        if options.get("n", 1) != 1:
            raise ValueError("This route does not support n")
        turn = Turn(service, chat, options["structured_outputs"])
        options["structured_outputs"] = turn.constraint
        options["max_tokens"] = max_tokens or options["max_tokens"]
        self._make_order([turn.prompt], options, None, turn.form)
        self._reader, self._size = turn.new_reader(), 0  # in characters, of the whole reply
        self._blocks: list[Block] = []
        self._after_call: list[tuple[str, str]] = []
        self._ending: CompletionOutput | None = None

    @abstractmethod
    def _begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self) -> Iterator[Json]: ...

    @abstractmethod
    def _whole(self) -> Json:
        """The reply as it stands."""

    def _frame(self, event: Json) -> str:
        return named_event(event)

    def last_events(self, error: ApiError | None) -> str:
        return "" if error is None else error.event(self.PATH)

    async def response(self, streams: list[OutputStream]) -> Pieces:
        return [piece async for pieces in self.chunks(streams) for piece in pieces]

    async def chunks(self, streams: list[OutputStream]) -> AsyncIterator[Pieces]:
        is_first = True
        async for output in streams[0]:
            self._take_account_of(0, output, is_first)
            for each in output.outputs:
                self._size += len(each.text)
                size = self._size if is_first or each.finish_reason else len(each.text)
                word = partial(self._worded, each, is_first)
                if pieces := await self._service.write(word) if size > QUICK_ITEMS else word():
                    yield pieces
                is_first = False

    def _worded(self, output: CompletionOutput, is_first: bool) -> Pieces:
        events = self._events(output, is_first)
        if self.is_streamed:
            return list(map(self._frame, events))
        list(events)
        return [dumps(self._whole() | self._last_fields)] if self._ending else []

    def _events(self, output: CompletionOutput, is_first: bool) -> Iterator[Json]:
        if is_first:
            yield from self._begin()
        for kind, text in self._reader.feed(output.text, output.finish_reason):
            if kind == "name":
                yield from self._end_call()
                yield from self._next_block("call", text)
            elif kind != "arguments" and self._blocks and self._blocks[-1].kind == "call":
                self._after_call.append((kind, text))  # more arguments may follow
            elif text:
                yield from self._write("call" if kind == "arguments" else kind, text)
        if output.finish_reason is not None:
            yield from self._end_call()
            for block in self._blocks[-1:]:
                block.is_cut = output.finish_reason == "length"
                yield from self._close(block)
            self._ending = output
            yield from self._end()

    def _end_call(self) -> Iterator[Json]:
        held, self._after_call = self._after_call, []
        for kind, events in groupby(held, key=lambda event: event[0]):
            if (text := "".join(piece for _, piece in events)).strip():
                yield from self._write(kind, text)

    def _next_block(self, kind: str, name: str = "") -> Iterator[Json]:
        if self._blocks:
            yield from self._close(self._blocks[-1])
        self._blocks.append(Block(len(self._blocks), kind, name))
        yield from self._open(self._blocks[-1])

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if not self._blocks or self._blocks[-1].kind != kind:
            yield from self._next_block(kind)
        self._blocks[-1].pieces.append(text)
        yield from self._extend(self._blocks[-1], text)

    def _reasoning_tokens(self) -> int:
        """Parsers see only text, so the thoughts are tokenized again."""
        text = "".join(block.text for block in self._blocks if block.kind == "reasoning")
        tokens = encode(self._service.tokenizer, text, add_special_tokens=False) if text else ()
        return min(len(tokens), self._made_tokens)
