"""Copies between host and device that never make the host wait.

torch's pinned allocator keeps a buffer out of use until its copy has ended, so each copy takes a
fresh one.
"""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """A host tensor that can be copied to the device with `non_blocking`."""
    host = torch.from_numpy(array)
    if device.type == "cpu":
        return host
    pinned = torch.empty_like(host, pin_memory=True)
    pinned.numpy()[...] = array  # torch's own copy would wake its threads, which then spin
    return pinned


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], list[Any]]:
    """Queue the copy. The function returned waits for it, and for nothing queued later."""
    if tensor.device.type == "cpu":
        return tensor.tolist
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    host.copy_(tensor, non_blocking=True)
    arrived = torch.cuda.Event()
    arrived.record()

    def wait() -> list[Any]:
        arrived.synchronize()
        return host.tolist()

    return wait
