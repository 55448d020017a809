"""Keeps the caller's torch settings out of the engine."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from vllm_rocm.device_spec import DeviceSpec


def _current_stream() -> torch.cuda.Stream:
    return torch.cuda.current_stream(torch.cuda.current_device())  # slower with no argument


class Isolation:
    """Work stays on the GPU and stream that were current at the start, and is never autocast."""

    def __init__(self, device: DeviceSpec) -> None:
        self._device_type = device.torch_device
        self._stream = torch.cuda.current_stream() if device.is_gpu else None

    def __call__(self) -> AbstractContextManager[None]:
        # Switching takes tens of microseconds, twice a step, and is seldom needed.
        moved = self._stream is not None and _current_stream() != self._stream
        if moved or torch.is_autocast_enabled(self._device_type):
            return self._switch()
        return nullcontext()

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """For work on the caller's tensors: after all that it has queued, and before the rest."""
        ours = self._stream
        theirs = None if ours is None else torch.cuda.current_stream()
        if ours is not None and theirs is not None:
            ours.wait_stream(theirs)
        try:
            with self():
                yield
        finally:
            if ours is not None and theirs is not None:
                theirs.wait_stream(ours)

    @contextmanager
    def _switch(self) -> Iterator[None]:
        with torch.autocast(self._device_type, enabled=False):
            if self._stream is None:
                yield
            else:
                with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
                    yield
