"""csrc/rocm/skinny_folded.cu"""

import ctypes

from torch import Tensor

from vllm_rocm.kernels.arguments import FoldedNorm
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.encodings.fp8 import Scaled, parts_of
from vllm_rocm.kernels.native.library import DTYPE_CODES, Library, address, struct_fields
from vllm_rocm.kernels.native.skinny_fp8 import fp8_linear


class _FoldedArgs(ctypes.Structure):
    _fields_ = struct_fields(
        void_p="x residual norm_weight stream weight weight_scales bias out",
        int64="weight_stride",
        int32="n k block_rows groups gated dtype format",
        float="eps norm_offset",
    )


def folded_linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    norm: FoldedNorm | None,
    gated: bool,
    *,
    library: Library,
) -> Tensor:
    """Rows may be padded."""
    if norm is None:
        assert isinstance(weight, Scaled)
        assert not gated
        return fp8_linear(x, weight, bias, library=library, entry_point="skinny_fp8_stream")
    (n, k), (values, scales) = weight.shape, parts_of(weight)
    assert x.shape == (1, k)
    assert x.stride(1) == values.stride(1) == 1
    assert scales is None or scales.is_contiguous()
    out = x.new_empty(1, n // 2 if gated else n)
    arguments = _FoldedArgs(
        *map(address, (x, norm.residual, norm.weight, norm.stream, values, scales, bias, out)),
        weight_stride=values.stride(0),
        n=n,
        k=k,
        gated=gated,
        dtype=DTYPE_CODES.get(x.dtype, -1),
        format=DTYPE_CODES.get(values.dtype, -1),
        eps=norm.eps,
        norm_offset=norm.offset,
    )
    if isinstance(weight, Scaled):
        arguments.block_rows, arguments.groups = weight.block_rows, weight.scales.shape[1]
    library.launch("skinny_folded", arguments, x.device)
    return out
