"""SiLU of the gate times the up projection, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _silu_and_mul(
    x_ptr: tl.tensor, out_ptr: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    # One flat grid, so that neighbouring programs read neighbouring memory.
    per_token: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // per_token).to(tl.int64)
    column = tl.program_id(0) % per_token * BLOCK + tl.arange(0, BLOCK)
    inside = column < SIZE
    gate = tl.load(x_ptr + token * 2 * SIZE + column, mask=inside).to(tl.float32)
    up = tl.load(x_ptr + token * 2 * SIZE + SIZE + column, mask=inside).to(tl.float32)
    out = gate / (1 + tl.exp(-gate)) * up
    tl.store(out_ptr + token * SIZE + column, out.to(out_ptr.dtype.element_ty), mask=inside)


def silu_and_mul(x: Tensor) -> Tensor:
    assert x.is_contiguous()
    tokens, size = x.shape[0], x.shape[1] // 2
    out = x.new_empty(tokens, size)
    _silu_and_mul[(tokens * -(-size // _BLOCK),)](x, out, size, _BLOCK)
    return out
