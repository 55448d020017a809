"""csrc/custom_allreduce"""

import ctypes
from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from vllm_rocm.kernels.native.library import DTYPE_CODES, Library, struct_fields

RANK_COUNTS = (2, 4, 6, 8)
CHUNK_BYTES = 16


class Link(IntEnum):
    NONE = 0
    REACHABLE = 1
    DIRECT = 2  # one hop of XGMI or NVLink


class _MailboxArgs(ctypes.Structure):
    _fields_ = (
        *struct_fields(void_p="mailbox", int32="peer link ticks_per_millisecond"),
        ("handle", ctypes.c_uint8 * 64),
    )


class _AllReduceArgs(ctypes.Structure):
    _fields_ = (
        *struct_fields(void_p="x missing", int64="patience", int32="chunks rank ranks shots dtype"),
        ("mailboxes", ctypes.c_void_p * max(RANK_COUNTS)),
    )


def link_to(peer_device: int, library: Library, device: torch.device) -> Link:
    arguments = _MailboxArgs(peer=peer_device)
    library.launch("mailbox_link", arguments, device)
    return Link(arguments.link)


class AllReduce:
    """One rank's end. Its 16 MiB of device memory last as long as the process."""

    def __init__(self, library: Library, device: torch.device, rank: int, seconds: float) -> None:
        self.seconds = seconds  # that a launch waits for a peer
        self._library, self._device, self._rank = library, device, rank
        library.launch("mailbox_make", made := _MailboxArgs(), device)
        self.address, self.handle = int(made.mailbox), bytes(made.handle)
        self._ticks_per_second = made.ticks_per_millisecond * 1000
        self.addresses: Sequence[int] = ()  # of every rank's mailbox, in this process
        pinned = device.type != "cpu"
        self._missing = torch.zeros(max(RANK_COUNTS), dtype=torch.int32, pin_memory=pinned)

    def open(self, handles: Sequence[bytes]) -> None:
        """Of all ranks, each in a process of its own."""

        def opened(handle: bytes) -> int:
            arguments = _MailboxArgs(handle=tuple(handle))
            self._library.launch("mailbox_open", arguments, self._device)
            return int(arguments.mailbox)

        self.addresses = [
            self.address if rank == self._rank else opened(handle)
            for rank, handle in enumerate(handles)
        ]

    def __call__(self, x: Tensor, shots: int) -> Tensor:
        """In place. Every rank makes the same calls, in the same order."""
        assert x.is_contiguous()
        assert x.nbytes % CHUNK_BYTES == 0
        arguments = _AllReduceArgs(
            x.data_ptr(),
            self._missing.data_ptr(),
            int(self.seconds * self._ticks_per_second),
            x.nbytes // CHUNK_BYTES,
            self._rank,
            len(self.addresses),
            shots,
            DTYPE_CODES.get(x.dtype, -1),
            tuple(self.addresses),
        )
        self._library.launch("all_reduce", arguments, x.device)
        return x

    def trouble(self) -> str | None:
        """Of the launches that have run. It never waits for the device."""
        if missing := [str(rank) for rank, late in enumerate(self._missing.tolist()) if late]:
            return f"Rank {' and '.join(missing)} did not reach an all-reduce in {self.seconds:g} s"
        return None
