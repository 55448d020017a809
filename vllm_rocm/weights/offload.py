"""Takes weights off their device, and brings them back.

Only their storages are emptied, so every tensor and view that a layer holds stays valid. The
addresses change, and so graphs must be captured again.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage

from vllm_rocm.kernels.encodings.base import tensors_of
from vllm_rocm.platforms import host_memory
from vllm_rocm.weights.table import Parameter

_CHUNK_BYTES = 2**26  # torch rounds pinned memory up to a power of two
_Sized = list[tuple[UntypedStorage, int]]


class Offload:
    def __init__(self, device: torch.device) -> None:
        self._device, self._pins = device, device.type != "cpu"
        self._chunks: list[Tensor] = []  # pinned ones serve again, for pinning is slow
        self._saved: _Sized = []
        self._others: _Sized = []

    def save(self, kept: Iterable[Parameter], others: Iterable[Parameter], *, whole: bool) -> None:
        """Copies the `kept` to the host, and with `whole` the others too. It frees nothing."""
        self._saved, self._others = _storages(kept), _storages(others)
        if whole:
            self._saved += self._others
        count = -(-sum(size for _, size in self._saved) // _CHUNK_BYTES) - len(self._chunks)
        if self._pins and count * _CHUNK_BYTES > (spare := host_memory.read().spare):
            raise RuntimeError(
                f"Sleep needs {count * _CHUNK_BYTES / 2**30:.1f} GiB of the host's memory, but "
                f"only {spare / 2**30:.1f} GiB can be spared. Level 2 needs far less than level 1."
            )
        for _ in range(count):
            self._chunks.append(
                torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self._pins)
            )
        for held, copy in self._pieces():
            copy.copy_(held, non_blocking=True)

    def discard_others(self) -> None:
        """They come back as zeros."""
        others = {id(storage) for storage, _ in self._others}
        self._saved = [each for each in self._saved if id(each[0]) not in others]

    def free(self) -> None:
        for storage, _ in self._saved + self._others:
            storage.resize_(0)

    def restore(self) -> None:
        """`free` undoes it, also if it raised."""
        for storage, size in self._saved + self._others:
            if storage.nbytes() != size:
                self._bytes_of(storage.resize_(size)).zero_()
        for held, copy in self._pieces():
            held.copy_(copy, non_blocking=True)

    def forget(self) -> None:
        """Once the weights are back for good."""
        self._saved, self._others = [], []
        if not self._pins:
            self._chunks = []

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The saved storages lie end to end in the chunks."""
        position = 0
        for storage, _ in self._saved:
            rest = self._bytes_of(storage)
            while len(rest):
                chunk, start = divmod(position, _CHUNK_BYTES)
                copy = self._chunks[chunk][start : start + len(rest)]
                yield rest[: len(copy)], copy
                rest, position = rest[len(copy) :], position + len(copy)

    def _bytes_of(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)


def _storages(parameters: Iterable[Parameter]) -> _Sized:
    found = (t.untyped_storage() for each in parameters for t in tensors_of(each.unpacked()))
    return list({each.data_ptr(): (each, each.nbytes()) for each in found}.values())
