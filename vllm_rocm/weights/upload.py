"""Copies weights to their device.

A GPU never reads a mapped file. HIP would pin the file's pages, and the driver stops the process's
queues whenever the kernel touches one of them, which makes loading take many times as long.
"""

from collections import deque

import torch
from torch import Tensor

_BUFFER_BYTES = 2**23


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The host fills one pinned buffer while the GPU reads the other, until its event.
        self._buffers: deque[tuple[Tensor, torch.cuda.Event | None]] = deque(
            (torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device="cpu").pin_memory(), None)
            for _ in range(0 if device.type == "cpu" else 2)
        )

    def moved(self, source: Tensor) -> Tensor:
        """Like `source.to(device)`."""
        if source.device.type == self._device.type:
            return source
        target = torch.empty(source.shape, dtype=source.dtype, device=self._device)
        self.copy(target, source)
        return target

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Like `target.copy_(source)`, for equal shapes."""
        if not (self._buffers and source.is_cpu):
            target.copy_(source)
        elif target.nbytes <= _BUFFER_BYTES:
            self._stage(target, source)
        elif len(target) == 1:
            self.copy(target[0], source[0])
        else:
            rows = max(1, _BUFFER_BYTES // target[0].nbytes)
            for piece in zip(target.split(rows), source.split(rows), strict=True):
                self.copy(*piece)

    def _stage(self, target: Tensor, source: Tensor) -> None:
        buffer, read = self._buffers.popleft()
        if read is not None:
            read.synchronize()
        staged = buffer[: target.nbytes].view(target.dtype).view(target.shape)
        target.copy_(staged.copy_(source), non_blocking=True)
        self._buffers.append((buffer, torch.cuda.current_stream(self._device).record_event()))
