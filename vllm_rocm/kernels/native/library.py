"""The compiled kernels, behind a C ABI of pointers, sizes and a stream."""

import ctypes
import hashlib
from pathlib import Path

import torch
from torch import Tensor

DTYPE_CODES = {
    torch.float16: 0,
    torch.bfloat16: 1,
    torch.float8_e4m3fn: 2,
    torch.float8_e4m3fnuz: 3,
    torch.float32: 4,
}
_ENTRY_POINTS = (
    "paged_attention",
    "skinny_stream",
    "skinny_matrix",
    "skinny_fp8_stream",
    "skinny_fp8_matrix",
    "skinny_folded",
    "all_reduce",
    "mailbox_make",
    "mailbox_link",
    "mailbox_open",
)


class NativeError(RuntimeError):
    def __init__(self, entry_point: str, code: int, text: str) -> None:
        super().__init__(f"{entry_point} failed with error {code}: {text}")
        self.code = code


class Library:
    def __init__(self, path: Path) -> None:
        self.digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
        library = ctypes.CDLL(str(path))
        self._error_text = library.vllm_rocm_error_text
        self._error_text.restype = ctypes.c_char_p
        self.launches_early = ctypes.c_int32.in_dll(library, "vllm_rocm_launches_early")
        self._functions = {name: getattr(library, f"vllm_rocm_{name}") for name in _ENTRY_POINTS}
        for function in self._functions.values():
            function.argtypes = (ctypes.c_void_p, ctypes.c_void_p)

    def launch(self, entry_point: str, arguments: ctypes.Structure, device: torch.device) -> None:
        """On torch's current stream, so that a graph captures it. The emulator has no streams."""
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        if code := self._functions[entry_point](ctypes.byref(arguments), stream):
            raise NativeError(entry_point, code, self._error_text(code).decode())


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def struct_fields(**names_by_type: str) -> list[tuple[str, type]]:
    """`int32="n k"` stands for two fields of ctypes.c_int32."""
    return [
        (name, getattr(ctypes, f"c_{kind}"))
        for kind, names in names_by_type.items()
        for name in names.split()
    ]
