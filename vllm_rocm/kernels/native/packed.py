"""csrc/rocm/packed_*.cu"""

import ctypes
from typing import Any, get_args

import torch
from torch import Tensor

from vllm_rocm.kernels.arguments import SILU, FoldedNorm, Gate
from vllm_rocm.kernels.encodings.coded import Code
from vllm_rocm.kernels.encodings.packed import STEP, Packed
from vllm_rocm.kernels.native.library import (
    DTYPE_CODES,
    Library,
    address,
    gate_fields,
    struct_fields,
)

MOST_TOKENS = 16  # that share a reading of the weight
MOST_STREAMED, MOST_NORMALIZED = 28672, 8192  # inputs of packed_stream, and of its norm
WIDENED_BYTES = 2**28  # of scratch memory. A larger weight goes through in pieces.
_CODES = get_args(Code)


class _PackedArgs(ctypes.Structure):
    _fields_ = struct_fields(
        void_p="x residual norm_weight stream codes scales zeros factors bias routes order out",
        int64="x_stride",
        int32="tokens tiles pairs_per_row experts n k plane_rows code group gate dtype format",
        float="eps norm_offset limit alpha shift up_limit",
    )


def linear(
    x: Tensor, weight: Packed, bias: Tensor | None, *, library: Library, entry_point: str
) -> Tensor:
    """`entry_point` is packed_stream or packed_matrix."""
    return _multiply(library, entry_point, x, weight, bias, None, len(x), tiles=1)


def folded_linear(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    norm: FoldedNorm,
    gated: bool,
    *,
    library: Library,
) -> Tensor:
    tensors = {"residual": norm.residual, "norm_weight": norm.weight, "stream": norm.stream}
    more: dict[str, Any] = {name: address(tensor) for name, tensor in tensors.items()}
    more |= {"eps": norm.eps, "norm_offset": norm.offset}
    gate = SILU if gated else None
    return _multiply(library, "packed_stream", x, weight, bias, gate, len(x), **more)


def experts_gemm(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    gate: Gate | None = None,
    *,
    pairs: int,
    order: Tensor | None,
    table: Tensor,
    library: Library,
) -> Tensor:
    """As kernels/experts.py calls it."""
    entry_point = "packed_stream" if order is None else "packed_matrix"
    more = {"routes": address(table), "order": address(order), "tiles": len(table)}
    return _multiply(library, entry_point, x, weight, bias, gate, pairs, **more)


def widened(weight: Packed, out: Tensor, *, library: Library) -> Tensor:
    assert out.is_contiguous()
    assert out.shape == weight.shape
    library.launch("packed_widen", _arguments(weight, out), out.device)
    return out


def widening_linear(x: Tensor, weight: Packed, bias: Tensor | None, *, library: Library) -> Tensor:
    """With many tokens, one more pass over the weight costs less than widening it in each tile."""
    n, k = weight.shape
    pieces = -(-n * k * x.itemsize // WIDENED_BYTES)
    step = min(n, -(-n // (256 * pieces)) * 256)
    out, scratch = x.new_empty(len(x), n), x.new_empty(step, k)
    for first in range(0, n, step):
        rows = slice(first, min(first + step, n))
        piece = weight if step == n else weight.rows(rows)
        wide = widened(piece, scratch[: rows.stop - first], library=library)
        if bias is None:
            torch.mm(x, wide.T, out=out[:, rows])
        else:
            torch.addmm(bias[rows], x, wide.T, out=out[:, rows])
    return out


def _multiply(
    library: Library,
    entry_point: str,
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    gate: Gate | None,
    tokens: int,
    **more: Any,
) -> Tensor:
    n = weight.factors.shape[-2]
    assert x.shape[1] == weight.columns
    assert x.stride(1) == 1
    out = x.new_empty(tokens, n // 2 if gate else n)
    more |= gate_fields(gate)
    sizes = {"x_stride": x.stride(0), "tokens": tokens, "pairs_per_row": tokens // len(x)}
    arguments = _arguments(weight, out, x=x.data_ptr(), bias=address(bias), **sizes, **more)
    library.launch(entry_point, arguments, x.device)
    return out


def _arguments(weight: Packed, out: Tensor, **more: Any) -> _PackedArgs:
    codes, encoding = weight.codes, weight.encoding
    return _PackedArgs(
        codes=codes.data_ptr(),
        scales=weight.scales.data_ptr(),
        zeros=address(weight.zeros),
        factors=weight.factors.data_ptr(),
        out=out.data_ptr(),
        experts=len(codes) if codes.ndim == 4 else 1,
        n=codes.shape[-2],
        k=weight.columns,
        plane_rows=codes.stride(-3) // STEP,
        code=_CODES.index(encoding.code),
        group=encoding.held_group,
        dtype=DTYPE_CODES.get(out.dtype, -1),
        format=DTYPE_CODES[encoding.fp8_dtype] if encoding.code == "fp8" else -1,
        **more,
    )
