"""Requests with images wait here while threads make their pixels, a bounded way ahead."""

import os
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

from vllm_rocm.core.scheduler import Scheduler
from vllm_rocm.core.sequence import Request
from vllm_rocm.plan import Image
from vllm_rocm.text.image_prompts import ImagePrompts, PromptImage

# A request keeps its pixels until it ends, since it may be preempted. One alone may take more.
MAX_PIXEL_BYTES = 2**32
_IDLE_SECONDS = 0.02  # after which an idle engine looks for other work


class _Started(NamedTuple):
    request: Request
    images: list[Future[Image]]


class ImageQueue:
    def __init__(self, prompts: ImagePrompts, scheduler: Scheduler) -> None:
        self._prompts, self._scheduler = prompts, scheduler
        # More would mostly take Python's lock from the step loop.
        self._threads = ThreadPoolExecutor(min(4, os.cpu_count() or 1))
        # All by request id, in the order of arrival.
        self._waiting = OrderedDict[str, tuple[Request, list[PromptImage]]]()
        self._started: dict[str, _Started] = {}
        self._sizes: dict[str, int] = {}
        self._held_bytes = 0

    def add(self, request: Request, images: list[PromptImage]) -> None:
        self._waiting[request.request_id] = request, images
        self._start_more()

    def drop(self, request_id: str) -> None:
        self._waiting.pop(request_id, None)
        if started := self._started.pop(request_id, None):
            for image in started.images:
                image.cancel()
        self._held_bytes -= self._sizes.pop(request_id, 0)
        self._scheduler.num_elsewhere = len(self._waiting) + len(self._started)

    def feed(self, *, waits: bool = False) -> None:
        """Hands the scheduler those that are ready. If it has no other work, it waits a while.

        With `waits`, it takes all that have begun, so that timing changes no plan.
        """
        self._start_more()
        scheduler = self._scheduler
        while self._started:
            request, images = next(iter(self._started.values()))
            patience = 0 if scheduler.has_work else _IDLE_SECONDS
            if wait(images, None if waits else patience).not_done:
                break
            del self._started[request.request_id]
            if error := next(filter(None, (each.exception() for each in images)), None):
                scheduler.refuse(request, f"An image could not be processed: {error!r}")
            else:
                scheduler.add(replace(request, images=tuple(each.result() for each in images)))
        scheduler.num_elsewhere = len(self._waiting) + len(self._started)

    def _start_more(self) -> None:
        while self._waiting:
            name, (request, images) = next(iter(self._waiting.items()))
            size = sum(each.pixel_bytes for each in images)
            if self._held_bytes and self._held_bytes + size > MAX_PIXEL_BYTES:
                break
            del self._waiting[name]
            self._sizes[name], self._held_bytes = size, self._held_bytes + size
            made = [self._threads.submit(self._prompts.with_pixels, each) for each in images]
            self._started[name] = _Started(request, made)
