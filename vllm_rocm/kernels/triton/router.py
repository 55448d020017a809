"""A router's float32 logits from 16-bit inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import FoldedNorm
from vllm_rocm.kernels.tiles import power_of_two
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs

_TILE_BYTES = 2**14  # of each operand in a turn of the loop. Few tokens want few turns.


@triton.jit
def _router_rows(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    gain_ptr: tl.tensor,  # None, or a norm's, like the next five
    residual_ptr: tl.tensor,
    stream_ptr: tl.tensor,
    normalized_ptr: tl.tensor,
    eps: float,
    gain_offset: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each expert and token. Its weights arrive while the kernel before it runs."""
    expert, token, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    inside, at = column < SIZE, token * SIZE + column
    row = tl.load(weight_ptr + expert * SIZE + column, mask=inside, other=0.0)
    if gain_ptr is not None:
        gain = tl.load(gain_ptr + column, mask=inside, other=0.0)
    wait_for_inputs()
    x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
    if gain_ptr is not None:
        x += tl.load(residual_ptr + at, mask=inside, other=0.0).to(tl.float32)
        stream = x.to(row.dtype)
        x = stream.to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x) / SIZE + eps) * (gain.to(tl.float32) + gain_offset)
        normalized = x.to(row.dtype)
        if expert == 0:
            tl.store(stream_ptr + at, stream, mask=inside)
            tl.store(normalized_ptr + at, normalized, mask=inside)
        x = normalized.to(tl.float32)  # as in a batch, so that it picks the same experts
    tl.store(out_ptr + token * tl.num_programs(0) + expert, tl.sum(x * row.to(tl.float32)))


@triton.jit(do_not_specialize=["tokens"])
def _router_tiles(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,  # tokens, and as many experts
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,  # the columns of a program
) -> None:
    wait_for_inputs()
    expert = tl.program_id(0) * TILE + tl.arange(0, TILE)
    token, column = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE), tl.arange(0, DEPTH)
    run = tl.program_id(2) if RUN < SIZE else 0
    column += run * RUN
    xs = x_ptr + (token % tokens * SIZE)[:, None] + column[None, :]
    weights = weight_ptr + (expert % EXPERTS * SIZE)[None, :] + column[:, None]
    out = tl.zeros([TILE, TILE], tl.float32)
    for base in range(0, RUN, DEPTH):
        inside = base + column < SIZE
        x = tl.load(xs + base, mask=inside[None, :], other=0.0)
        weight = tl.load(weights + base, mask=inside[:, None], other=0.0)
        out = tl.dot(x, weight, out, input_precision="ieee")
    real = (token < tokens)[:, None] & (expert < EXPERTS)[None, :]
    token = token * ((SIZE + RUN - 1) // RUN) + run
    tl.store(out_ptr + token[:, None] * EXPERTS + expert[None, :], out, mask=real)


def router_logits(x: Tensor, weight: Tensor, *, tiles: int) -> Tensor:
    if tiles == 1:
        return _by_rows(x, weight, None, None, None, None, 0.0, 0.0)
    return products_in_runs(x, weight, tiles, x.shape[1])[:, 0]


def products_in_runs(x: Tensor, weight: Tensor, tile: int, run: int) -> Tensor:
    """float32 [tokens, runs, outputs]. Each run has at least so many of the columns."""
    assert x.is_contiguous()
    depth = _TILE_BYTES // tile // x.itemsize
    runs = -(-x.shape[1] // (run := run + -run % depth))
    out = x.new_empty(len(x), runs, len(weight), dtype=torch.float32)
    grid = -(-len(weight) // tile), -(-len(x) // tile), runs
    _router_tiles[grid](x, weight, out, len(x), *weight.shape, tile, depth, run, **EARLY)
    return out


def folded_router(x: Tensor, weight: Tensor, norm: FoldedNorm) -> tuple[Tensor, Tensor]:
    tensors = norm.weight, norm.residual, norm.stream, (normalized := torch.empty_like(x))
    return _by_rows(x, weight, *tensors, norm.eps, norm.offset), normalized


def _by_rows(x: Tensor, weight: Tensor, *norm: Tensor | float | None) -> Tensor:
    assert x.is_contiguous()
    (experts, size), out = weight.shape, x.new_empty(len(x), len(weight), dtype=torch.float32)
    block = power_of_two(size)
    warps = 4 if block <= 2048 else 8
    _router_rows[(experts, len(x))](x, weight, out, *norm, size, block, num_warps=warps, **EARLY)
    return out
