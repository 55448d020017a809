"""Decodes the images of an offline call, on several threads."""

import asyncio
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vllm_rocm import checks
from vllm_rocm.media.sources import THREADS, ImageSources
from vllm_rocm.text.chat import Rendered
from vllm_rocm.text.image_prompts import ImagePrompts

_AHEAD = 4 * THREADS  # prompts. A generator of them may open a file for each.


def with_images_read(
    prompts: Iterable[Any], marks: ImagePrompts, sources: ImageSources, options: Any
) -> list[Any]:
    """`options` are the processor's. A prompt's own win."""
    if options is not None and not isinstance(options, Mapping):
        raise checks.invalid("mm_processor_kwargs", "a dict", options)

    def expanded(prompt: Any) -> Any:
        if isinstance(prompt, Rendered):
            return prompt.expanded(marks, asyncio.run(sources.pictures(prompt.images)), options)
        if options and isinstance(own := prompt.get("mm_processor_kwargs") or {}, Mapping):
            prompt = {**prompt, "mm_processor_kwargs": {**options, **own}}
        return marks.expanded(prompt, add_special_tokens=True)

    def collect(leaving: int) -> None:
        while len(pending) > leaving:
            index, work = pending.popleft()
            try:
                batch[index] = work.result()
            except ValueError as error:
                raise ValueError(f"Prompt {index}: {error}" if batch[1:] else error) from None

    batch: list[Any] = []
    pending: deque[tuple[int, Future[Any]]] = deque()
    threads = ThreadPoolExecutor(THREADS)
    try:
        for index, prompt in enumerate(prompts):
            batch.append(prompt)
            is_dict_with_images = isinstance(prompt, Mapping) and "multi_modal_data" in prompt
            if is_dict_with_images or isinstance(prompt, Rendered):
                pending.append((index, threads.submit(expanded, prompt)))
                collect(leaving=_AHEAD)
        collect(leaving=0)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return batch
