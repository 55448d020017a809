"""The compiled kernels, behind a C ABI of pointers, sizes and a stream."""

import ctypes
import hashlib
from pathlib import Path

import torch
from torch import Tensor

from vllm_rocm.kernels.arguments import Gate

DTYPE_CODES = {
    torch.float16: 0,
    torch.bfloat16: 1,
    torch.float8_e4m3fn: 2,
    torch.float8_e4m3fnuz: 3,
    torch.float32: 4,
}
_GATES = ("silu", "gelu", "clamped", "soft")  # as in csrc/rocm/gates.h, where 0 is none


class NativeError(RuntimeError):
    def __init__(self, entry_point: str, code: int, text: str) -> None:
        super().__init__(f"{entry_point} failed with error {code}: {text}")
        self.code = code


class Library:
    def __init__(self, path: Path) -> None:
        self.digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
        library = self._library = ctypes.CDLL(str(path))
        self._error_text = library.vllm_rocm_error_text
        self._error_text.restype = ctypes.c_char_p
        self.launches_early = ctypes.c_int32.in_dll(library, "vllm_rocm_launches_early")

    def launch(self, entry_point: str, arguments: ctypes.Structure, device: torch.device) -> None:
        """On torch's current stream, so that a graph captures it. The emulator has no streams."""
        is_gpu = device.type == "cuda"
        stream = torch.cuda.current_stream(device.index).cuda_stream if is_gpu else None
        function = getattr(self._library, f"vllm_rocm_{entry_point}")
        if code := function(ctypes.byref(arguments), ctypes.c_void_p(stream)):
            raise NativeError(entry_point, code, self._error_text(code).decode())


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def gate_fields(gate: Gate | None) -> dict[str, float]:
    if gate is None:
        return {}
    fields = gate._asdict()
    return {"gate": 1 + _GATES.index(fields.pop("kind")), **fields}


def struct_fields(**names_by_type: str) -> list[tuple[str, type]]:
    """`int32="n k"` stands for two fields of ctypes.c_int32."""
    return [
        (name, getattr(ctypes, f"c_{kind}"))
        for kind, names in names_by_type.items()
        for name in names.split()
    ]
