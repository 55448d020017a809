"""The residual add and the mixture of a token's sums, each of which is read once."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.tiles import power_of_two
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs
from vllm_rocm.kernels.triton.pointers import of_any_size


@triton.jit
def _score(x: tl.tensor, query: tl.tensor, eps: float, SIZE: tl.constexpr) -> tl.tensor:
    return tl.sum(x * query) * tl.rsqrt(tl.sum(x * x) / SIZE + eps)


@triton.jit(do_not_specialize=["last", "begins"])
def _attention_residual(
    x_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    query_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    sums_stride: int,
    last: int,
    begins: int,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, sums = column < SIZE, sums_ptr + token * sums_stride + column
    query = tl.load(query_ptr + column, mask=inside, other=0.0).to(tl.float32)
    query *= tl.load(weight_ptr + column, mask=inside, other=0.0).to(tl.float32)
    wait_for_inputs()
    x = tl.load(x_ptr + token * SIZE + column, mask=inside, other=0.0)
    so_far = tl.load(sums + last * SIZE, mask=inside, other=0.0)
    ahead = tl.load(sums, mask=inside, other=0.0)
    x = (x.to(tl.float32) + tl.where(begins == 0, so_far.to(tl.float32), 0.0)).to(x.dtype)
    mixture, total = x.to(tl.float32), 1.0
    best = _score(mixture, query, eps, SIZE)
    for index in range(last):  # the next sum is on its way while this one is scored
        own = ahead.to(tl.float32)
        ahead = tl.load(sums + (index + 1) * SIZE, mask=inside, other=0.0)
        score = _score(own, query, eps, SIZE)
        top = tl.maximum(best, score)
        kept, share = tl.exp(best - top), tl.exp(score - top)
        mixture, total, best = mixture * kept + own * share, total * kept + share, top
    tl.store(sums + last * SIZE, x, mask=inside)
    tl.store(out_ptr + token * SIZE + column, mixture * (1 / total), mask=inside)


def attention_residual(
    x: Tensor, sums: Tensor, weight: Tensor, query: Tensor, eps: float, begins: bool
) -> Tensor:
    assert x.is_contiguous()
    (tokens, count, size), out = sums.shape, x.new_empty(x.shape)
    block = power_of_two(size)
    _attention_residual[(tokens,)](
        *(x, of_any_size(sums), weight, query, out, eps, sums.stride(0), count - 1, int(begins)),
        SIZE=size,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
        num_stages=1,
        **EARLY,
    )
    return out
