"""Collectives between GPUs: RCCL, or NCCL, which has the same interface.

It is called directly, on torch's current stream. torch.distributed's watchdog would query events
during the capture of a graph, which is reported to abort on ROCm.
"""

import ctypes
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.distributed.rendezvous import CollectiveError, Rendezvous
from vllm_rocm.platforms.native import mapped_library

_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_BYTES, _SUM = 1, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 128),)


_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "GetUniqueId": (c_void_p,),
    "CommInitRank": (c_void_p, c_int, _UniqueId, c_int),
    "AllReduce": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "AllGather": (c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p),
    "CommGetAsyncError": (c_void_p, c_void_p),
}


class Rccl:
    def __init__(self, rendezvous: Rendezvous, path: Path | None) -> None:
        """Without a path, the library is the one that torch loaded."""
        path = path or mapped_library("librccl.so") or mapped_library("libnccl.so")
        if path is None:
            raise ValueError("This torch has loaded no RCCL. Name one in VLLM_NCCL_SO_PATH.")
        self.name = "RCCL" if "rccl" in path.name else "NCCL"
        self._library, seat = ctypes.CDLL(str(path)), rendezvous.seat
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        for name, arguments in _ARGUMENTS.items():
            getattr(self._library, f"nccl{name}").argtypes = arguments
        self._size, self._comm, unique = seat.size, c_void_p(), _UniqueId()
        if seat.rank == 0:
            self._call("GetUniqueId", byref(unique))
        unique = _UniqueId.from_buffer_copy(rendezvous.exchange(bytes(unique))[0])
        self._call("CommInitRank", byref(self._comm), seat.size, unique, seat.rank)

    def all_reduce(self, x: Tensor) -> Tensor:
        data, stream = x.data_ptr(), torch.cuda.current_stream().cuda_stream
        self._call("AllReduce", data, data, x.numel(), _TYPES[x.dtype], _SUM, self._comm, stream)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        out, stream = x.new_empty(self._size, *x.shape), torch.cuda.current_stream().cuda_stream
        self._call("AllGather", x.data_ptr(), out.data_ptr(), x.nbytes, _BYTES, self._comm, stream)
        return out

    def trouble(self) -> str | None:
        self._call("CommGetAsyncError", self._comm, byref(code := c_int()))
        return self._described("A collective", code.value) if code.value else None

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._library, f"nccl{name}")(*arguments):
            raise CollectiveError(self._described(name, code))

    def _described(self, what: str, code: int) -> str:
        text = self._library.ncclGetErrorString(code).decode()
        return f"{what} failed in {self.name}: {text}. NCCL_DEBUG=WARN shows more."
