"""Collectives between CPU ranks."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from vllm_rocm.distributed.rendezvous import CollectiveError, Rendezvous


class _Store(Store):
    """torch's own would listen on every interface, and let anybody write."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__()
        self._rendezvous = rendezvous

    def set(self, key: str, value: Any) -> None:
        self._rendezvous.set(f"gloo/{key}", bytes(value))

    def get(self, key: str) -> bytes:
        return bytes(self._rendezvous.get(f"gloo/{key}"))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class Gloo:
    name = "gloo"

    def __init__(self, rendezvous: Rendezvous, seconds: float) -> None:
        backend: Any = dist.ProcessGroupGloo
        seat, options = rendezvous.seat, backend._Options()  # noqa: SLF001
        options._devices = [backend.create_device(hostname=seat.address)]  # noqa: SLF001
        options._timeout = timedelta(seconds=seconds)  # noqa: SLF001
        self._store, self._size = _Store(rendezvous), seat.size
        self._group = backend(self._store, seat.rank, seat.size, options)

    def all_reduce(self, x: Tensor) -> Tensor:
        wide = x.float()  # gloo would round after every addition
        _wait(self._group.allreduce([wide]))
        return wide.to(x.dtype)

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self._size, *x.shape)
        _wait(self._group.allgather([list(out.view(torch.uint8))], [x.view(torch.uint8)]))
        return out

    def trouble(self) -> str | None:
        return None  # its calls wait, and raise


def _wait(work: Any) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise CollectiveError(f"A collective failed: {error}") from None
