"""csrc/rocm/skinny_experts.cu"""

import ctypes

from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.arguments import PLAIN_EXPERTS, ExpertParams, Gate, Routes
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.encodings.fp8 import Scaled, parts_of
from vllm_rocm.kernels.native.library import (
    DTYPE_CODES,
    Library,
    address,
    gate_fields,
    struct_fields,
)

MOST_ROUTES = 64  # of a token


class _ExpertArgs(ctypes.Structure):
    _fields_ = struct_fields(
        void_p="x weight weight_scales routes shares out",
        int64="expert_stride weight_stride",
        int32="tokens top_k experts n k block_rows groups gate dtype format",
        float="limit alpha shift up_limit",
    )


def experts(
    x: Tensor,
    routes: Routes,
    gate_up: Matrix,
    down: Matrix,
    form: Fp8Config | None,
    params: ExpertParams = PLAIN_EXPERTS,
    *,
    library: Library,
) -> Tensor:
    """With no biases and no order. It quantizes no input."""
    assert params.gate_up_bias is params.down_bias is params.order is None
    activated, out = x.new_empty(*routes[0].shape, down.shape[2]), x.new_empty(x.shape)
    _launch(library, x, routes, gate_up, params.gate, activated)
    _launch(library, activated, routes, down, None, out)
    return out


def _launch(
    library: Library, x: Tensor, routes: Routes, weight: Matrix, gate: Gate | None, out: Tensor
) -> None:
    values, scales = parts_of(weight)
    assert all(each is None or each.is_contiguous() for each in (x, scales, *routes))
    assert values.stride(2) == 1
    arguments = _ExpertArgs(
        *map(address, (x, values, scales, *routes, out)),
        *values.stride()[:2],
        *routes[0].shape,
        *values.shape,
        dtype=DTYPE_CODES.get(x.dtype, -1),
        format=DTYPE_CODES.get(values.dtype, -1),
        **gate_fields(gate),
    )
    if isinstance(weight, Scaled):
        arguments.block_rows, arguments.groups = weight.block_rows, weight.scales.shape[2]
    library.launch("skinny_experts", arguments, x.device)
