"""Copies between host and device that never make the host wait.

torch's pinned allocator keeps a buffer out of use until its copy has ended, so each copy takes a
fresh one.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

Read = TypeVar("Read")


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


def download_pieces(pieces: Iterable[Tensor], count: int) -> Callable[[], NDArray[Any]]:
    """Like `download`, for `count` rows that the device need not hold all at once."""
    host, at = None, 0
    for piece in pieces:
        if host is None:
            size = (count, *piece.shape[1:])
            host = torch.empty(size, dtype=piece.dtype, device="cpu", pin_memory=not piece.is_cpu)
        host[at : at + len(piece)].copy_(piece, non_blocking=True)
        at += len(piece)
    assert host is not None
    return host.numpy if piece.is_cpu else _once_arrived(host.numpy, piece)


def download(tensor: Tensor) -> Callable[[], list[Any]]:
    """Queue the copy. The function returned waits for it, and for nothing queued later."""
    if tensor.device.type == "cpu":
        return tensor.tolist
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    host.copy_(tensor, non_blocking=True)
    return _once_arrived(host.tolist, tensor)


def _once_arrived(read: Callable[[], Read], source: Tensor) -> Callable[[], Read]:
    arrived = torch.cuda.Event()
    arrived.record(torch.cuda.current_stream(source.device.index))  # torch is slow to find it

    def wait() -> Read:
        arrived.synchronize()
        return read()

    return wait
