"""csrc/rocm/skinny_fp8.cu"""

import ctypes

from torch import Tensor

from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.encodings.fp8 import Scaled, parts_of
from vllm_rocm.kernels.native.library import DTYPE_CODES, Library, address, struct_fields


class _Fp8GemmArgs(ctypes.Structure):
    _fields_ = struct_fields(
        void_p="x x_scales weight weight_scales bias out",
        int64="x_stride x_scales_stride weight_stride",
        int32="tokens n k block_rows groups dtype format",
    )


def fp8_linear(
    x: Matrix, weight: Scaled, bias: Tensor | None, *, library: Library, entry_point: str
) -> Tensor:
    """`entry_point` is skinny_fp8_stream or skinny_fp8_matrix. Rows may be padded."""
    values, scales = parts_of(x)
    (tokens, k), (n, groups) = x.shape, (weight.shape[0], weight.scales.shape[1])
    assert weight.shape[1] == k
    assert values.stride(1) == weight.values.stride(1) == 1
    assert weight.scales.is_contiguous()
    assert scales is None or (values.dtype, scales.shape[1]) == (weight.values.dtype, groups)
    out = values.new_empty(tokens, n, dtype=x.dtype)
    arguments = _Fp8GemmArgs(
        *map(address, (values, scales, weight.values, weight.scales, bias, out)),
        values.stride(0),
        0 if scales is None else scales.stride(1),
        weight.values.stride(0),
        tokens,
        n,
        k,
        weight.block_rows,
        groups,
        DTYPE_CODES.get(x.dtype, -1),
        DTYPE_CODES.get(weight.values.dtype, -1),
    )
    library.launch(entry_point, arguments, values.device)
    return out
