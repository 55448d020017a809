"""csrc/rocm/skinny_gemm.cu"""

import ctypes

from torch import Tensor

from vllm_rocm.kernels.native.library import DTYPE_CODES, Library, address, struct_fields


class _GemmArgs(ctypes.Structure):
    _fields_ = struct_fields(
        void_p="x weight bias out", int64="x_stride weight_stride", int32="tokens n k dtype"
    )


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, library: Library, entry_point: str
) -> Tensor:
    """`entry_point` is skinny_stream or skinny_matrix. Rows may be padded."""
    (tokens, k), n = x.shape, weight.shape[0]
    assert weight.shape[1] == k
    assert x.stride(1) == weight.stride(1) == 1
    assert x.dtype == weight.dtype
    out = x.new_empty(tokens, n)
    arguments = _GemmArgs(
        *map(address, (x, weight, bias, out)),
        x.stride(0),
        weight.stride(0),
        tokens,
        n,
        k,
        DTYPE_CODES.get(x.dtype, -1),
    )
    library.launch(entry_point, arguments, x.device)
    return out
