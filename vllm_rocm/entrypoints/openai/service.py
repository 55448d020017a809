"""The model behind the routes, and the limits on what it takes in."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from vllm_rocm import checks
from vllm_rocm.entrypoints.async_engine import AsyncLLMEngine
from vllm_rocm.entrypoints.openai.protocol import (
    ApiError,
    Json,
)
from vllm_rocm.entrypoints.output_stream import OutputStream
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text.vocabulary import Vocabulary

Made = TypeVar("Made")


@dataclass(frozen=True)
class ServiceOptions:
    model_names: tuple[str, ...]
    chat_template: str | None = None
    response_role: str = "assistant"
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    max_queued_sequences: int | None = None


class Service:
    def __init__(self, engine: AsyncLLMEngine, options: ServiceOptions) -> None:
        self.engine, self.options, self.started = engine, options, int(time.time())
        self.vocabulary = None if engine.tokenizer is None else Vocabulary(engine.tokenizer)
        self._open_sequences = 0
        longest = 0 if engine.tokenizer is None else max(map(len, engine.tokenizer.get_vocab()))
        self._most_characters = engine.max_model_len * longest

    @property
    def tokenizer(self) -> Any:
        if self.engine.tokenizer is None:
            raise ValueError("This server has no tokenizer, so it takes only token ids")
        return self.engine.tokenizer

    def check_model(self, body: Json) -> str:
        names = self.options.model_names
        if (name := checks.text("model", body.get("model") or names[0])) not in names:
            message = f"The model {name[:200]!r} does not exist. This server has {', '.join(names)}"
            raise ApiError(404, message, "model")
        return name

    def check_length(self, text: str) -> str:
        """Refuses, before the work of tokenizing, what cannot fit even in the longest tokens."""
        if 0 < self._most_characters < len(text):
            raise ValueError(
                f"The prompt has {len(text)} characters, which cannot fit in this model's "
                f"{self.engine.max_model_len} tokens"
            )
        return text

    async def read(self, reader: Callable[["Service", Json], Made], body: Json) -> Made:
        """On a thread, since a template or a long text would hold up the streams."""
        return await asyncio.to_thread(reader, self, body)

    @asynccontextmanager
    async def running(
        self, name: str, prompts: list[Json], settings: list[SamplingParams], priority: int
    ) -> AsyncIterator[list[OutputStream]]:
        """Raises unless the engine takes all the prompts. Leaving aborts what has not ended."""
        count = sum(each.best_of or each.n for each in settings)
        most = self.options.max_queued_sequences
        if most is not None and self._open_sequences + count > most:
            message = f"This request has {count} sequences, {self._open_sequences} are open"
            raise ApiError(400 if count > most else 429, f"{message}, and the limit is {most}")
        self._open_sequences += count
        try:
            async with AsyncExitStack() as stack:
                streams = [
                    await stack.enter_async_context(
                        self.engine._opened(prompt, params, f"{name}-{index}", priority)
                    )
                    for index, (prompt, params) in enumerate(zip(prompts, settings, strict=True))
                ]
                for stream in streams:
                    await stream.accepted
                yield streams
        finally:
            self._open_sequences -= count
