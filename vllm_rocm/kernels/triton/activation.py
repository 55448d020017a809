"""A gated activation, and quantizing. Either, or both in one pass."""

from functools import partial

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
def gelu(x: tl.tensor) -> tl.tensor:
    """The tanh form. Half of 1 + tanh(u) is the logistic function of 2u."""
    return x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (1 + tl.exp(2 * x))


@triton.jit
def _activate(
    x_ptr: tl.tensor,
    GATE: tl.constexpr,  # silu, gelu or none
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
    x_ptr += token * (SIZE if GATE == "none" else 2 * SIZE) + column
    y = tl.load(x_ptr, mask=column < SIZE, other=0.0).to(tl.float32)
    if GATE != "none":
        y = gelu(y) if GATE == "gelu" else silu(y)
        y *= tl.load(x_ptr + SIZE, mask=column < SIZE, other=0.0).to(tl.float32)
    store_row(y, token, first, out_ptr, scales_ptr, scales_stride, SIZE, GROUP, FNUZ, POWER_OF_TWO)


def _launch(gate: str, x: Tensor, form: Fp8Config | None) -> Matrix:
    assert x.is_contiguous()
    out, programs, arguments = row_output(x, x.shape[1] // (1 if gate == "none" else 2), form)
    _activate[(programs,)](x, gate, **arguments, **EARLY)
    return out


silu_and_mul = partial(_launch, "silu")
gelu_and_mul = partial(_launch, "gelu")
quantize = partial(_launch, "none")
