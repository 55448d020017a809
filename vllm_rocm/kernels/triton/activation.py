"""SiLU of the gate times the up projection, and quantizing. Either, or both in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs
from vllm_rocm.kernels.triton.fp8 import row_output, store_row


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def _activate(
    x_ptr: tl.tensor,
    GATED: tl.constexpr,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    scales_stride: int,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    FNUZ: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    wait_for_inputs()
    # One flat grid, so that neighbouring programs read neighbouring memory.
    per_token: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // per_token).to(tl.int64)
    first = tl.program_id(0) % per_token * BLOCK
    column = first + tl.arange(0, BLOCK)
    x_ptr += token * (2 * SIZE if GATED else SIZE) + column
    y = tl.load(x_ptr, mask=column < SIZE, other=0.0).to(tl.float32)
    if GATED:
        y = silu(y) * tl.load(x_ptr + SIZE, mask=column < SIZE, other=0.0).to(tl.float32)
    store_row(y, token, first, out_ptr, scales_ptr, scales_stride, SIZE, GROUP, FNUZ, POWER_OF_TWO)


def silu_and_mul(x: Tensor, fp8: Fp8Config | None) -> Matrix:
    assert x.is_contiguous()
    out, programs, arguments = row_output(x, x.shape[1] // 2, fp8)
    _activate[(programs,)](x, True, **arguments, **EARLY)
    return out


def quantize(x: Tensor, fp8: Fp8Config) -> Matrix:
    assert x.is_contiguous()
    out, programs, arguments = row_output(x, x.shape[1], fp8)
    _activate[(programs,)](x, False, **arguments, **EARLY)
    return out
