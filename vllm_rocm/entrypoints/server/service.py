"""The model behind the routes, and the limits on what it takes in."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from vllm_rocm import checks
from vllm_rocm.engine.client import EngineClient
from vllm_rocm.engine.order import Order
from vllm_rocm.engine.output_stream import OutputStream
from vllm_rocm.entrypoints.server.protocols import wire
from vllm_rocm.entrypoints.server.protocols.errors import ApiError
from vllm_rocm.entrypoints.server.protocols.wire import Json
from vllm_rocm.lora.request import LoRARequest
from vllm_rocm.media.pictures import Picture
from vllm_rocm.media.sources import ImageSources
from vllm_rocm.text.encoding import encode_within
from vllm_rocm.text.pooled_prompts import PooledPrompts

Result = TypeVar("Result")
_SMALL_BODY_BYTES = 2**16
_PICTURES = "loaded pictures"  # a field of a body, which `read` always sets


class _ImagesNeeded(Exception):
    """Ends the first reading of a body, so that no reading thread waits for its images."""


@dataclass(frozen=True)
class ServiceOptions:
    model_names: tuple[str, ...]
    chat_template: str | None = None
    default_chat_template_kwargs: Json | None = None
    response_role: str = "assistant"
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    max_queued_sequences: int | None = None
    enable_tokenizer_info_endpoint: bool = False
    lora_modules: tuple[LoRARequest, ...] = ()


class Service:
    def __init__(self, engine: EngineClient, options: ServiceOptions, images: ImageSources) -> None:
        self.engine, self.options, self.started = engine, options, int(time.time())
        self.vocabulary, self._images = engine.vocabulary, images
        self.adapters = {each.name: each for each in options.lora_modules}
        self.model_names = (*options.model_names, *self.adapters)
        pooling, context = engine.pooling, engine.max_model_len
        self.pooled_prompts = PooledPrompts(pooling, engine.tokenizer, context) if pooling else None
        self.open_requests = self._open_sequences = 0
        # Large bodies take turns, which bounds their memory and leaves the small ones a way past.
        self._large_bodies, self._long_replies = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._bodies_with_images = ThreadPoolExecutor(4)  # they may run the image processor

    @property
    def tokenizer(self) -> Any:
        if self.engine.tokenizer is None:
            raise ValueError("This server has no tokenizer, so it takes only token ids")
        return self.engine.tokenizer

    def check_model(self, body: Json) -> str:
        names = self.model_names
        if (name := checks.text("model", body.get("model") or names[0])) not in names:
            message = f"The model {name[:200]!r} does not exist. This server has {', '.join(names)}"
            raise ApiError(404, message, "model")
        return name

    def tokenized(self, text: str, *, special: bool, limit: int) -> Json:
        """A prompt. It is refused early if it is far beyond `limit` tokens."""
        ids = encode_within(self.tokenizer, text, limit, add_special_tokens=special)
        return {"prompt": text, "prompt_token_ids": ids}

    async def read(self, parse: Callable[["Service", Json], Result], body: Json | bytes) -> Result:
        """On a thread, since a template or a long text would hold up the streams."""

        def read(pictures: list[Picture] | None) -> Result:
            fields = wire.loads(body) if isinstance(body, bytes) else body
            return parse(self, fields | {_PICTURES: pictures})

        is_large = isinstance(body, bytes) and len(body) > _SMALL_BODY_BYTES
        threads = self._large_bodies if is_large else None
        run = asyncio.get_running_loop().run_in_executor
        try:
            return await run(threads, read, None)
        except _ImagesNeeded as needed:
            sources = list(needed.args)
        return await run(self._bodies_with_images, read, await self._images.pictures(sources))

    @staticmethod
    def pictures(sources: list[Any], body: Json) -> list[Picture]:
        """For a `parse` of `read`, which loads them and then calls it again."""
        if body[_PICTURES] is None:
            raise _ImagesNeeded(*sources)
        return list(body[_PICTURES])

    async def write(self, render: Callable[[], Result]) -> Result:
        """A long part of a reply, on a thread."""
        return await asyncio.get_running_loop().run_in_executor(self._long_replies, render)

    @asynccontextmanager
    async def running(self, name: str, order: Order) -> AsyncIterator[list[OutputStream]]:
        """A prompt counts against the limit until the engine has finished it, read or not."""
        seqs_a_prompt = order.params.best_of or order.params.n
        limit = self.options.max_queued_sequences
        unfinished = set(range(len(order.prompts)))
        count = seqs_a_prompt * len(unfinished)
        if limit is not None and self._open_sequences + count > limit:
            message = f"This request has {count} sequences, {self._open_sequences} are open"
            raise ApiError(400 if count > limit else 429, f"{message}, and the limit is {limit}")

        def release(indices: list[int], _: object = None) -> None:
            self._open_sequences -= seqs_a_prompt * len(unfinished.intersection(indices))
            unfinished.difference_update(indices)

        self._open_sequences += count
        self.open_requests += 1
        try:
            ids = [f"{name}-{index}" for index in range(len(order.prompts))]
            async with self.engine.open(ids, order) as streams:
                for index, stream in enumerate(streams):
                    stream.finished.add_done_callback(partial(release, [index]))
                yield streams
        finally:
            self.open_requests -= 1
            release(list(unfinished))
