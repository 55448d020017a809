"""Chooses each token's experts, and groups the (token, expert) pairs by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import Routes, Routing
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs

_INF = tl.constexpr(float("inf"))
_LARGEST = tl.constexpr(3e38)


@triton.jit(do_not_specialize=["first", "end"])
def _route(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    first: int,
    end: int,
    logits_stride: int,
    LEAST_TOTAL: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    real = expert < EXPERTS
    logits_ptr += token * logits_stride
    score = tl.load(logits_ptr + expert, mask=real, other=-_INF).to(tl.float32)
    share = tl.exp(score - tl.max(score))
    share /= tl.sum(share)
    if bias_ptr is not None:
        score = share + tl.load(bias_ptr + expert, mask=real, other=0.0)
    # Whatever the logits hold, every real expert outranks those that are taken or absent.
    score = tl.where(real, tl.where(score == score, tl.maximum(score, -_LARGEST), 0.0), -_INF)
    rank = tl.full([BLOCK], TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        best = expert == tl.argmax(score, 0)
        rank, score = tl.where(best, place, rank), tl.where(best, -_INF, score)
    chosen = rank < TOP_K
    if LEAST_TOTAL is not None:
        share /= tl.maximum(tl.sum(tl.where(chosen, share, 0.0)), LEAST_TOTAL)
    if scales_ptr is not None:
        share *= tl.load(scales_ptr + expert, mask=real, other=0.0).to(tl.float32)
    held = (expert >= first) & (expert < end)
    tl.store(ids_ptr + token * TOP_K + rank, tl.where(held, expert, end) - first, mask=chosen)
    tl.store(weights_ptr + token * TOP_K + rank, tl.where(held, share, 0.0), mask=chosen)


def route(logits: Tensor, routing: Routing) -> Routes:
    assert logits.stride(1) == 1
    (tokens, experts), top_k = logits.shape, routing.top_k
    ids = logits.new_empty(tokens, top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, top_k, dtype=torch.float32)
    held = routing.held or (0, experts)
    sizes = (routing.least_total, experts, top_k, 1 << (experts - 1).bit_length())
    tensors = logits, routing.bias, routing.scales, ids, weights
    _route[(tokens,)](*tensors, *held, logits.stride(0), *sizes, num_warps=1, **EARLY)
    return ids, weights


@triton.jit(do_not_specialize=["pairs"])
def _group_pairs(
    ids_ptr: tl.tensor,
    order_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    pairs: int,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each expert. None needs another's result, so there are no atomics."""
    wait_for_inputs()
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for base in range(0, pairs, BLOCK):
        ids = tl.load(ids_ptr + base + lane, mask=base + lane < pairs, other=expert)
        earlier += (ids < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for base in range(0, pairs, BLOCK):
        own = tl.load(ids_ptr + base + lane, mask=base + lane < pairs, other=-1) == expert
        tl.store(order_ptr + end + tl.cumsum(own.to(tl.int32), 0) - 1, base + lane, mask=own)
        end += tl.sum(own.to(tl.int32))
    # Adding the expert leaves each one room for a ragged last tile. A tile to spare is empty.
    first_tile, count = start // TILE + expert, end // TILE - start // TILE + 1
    for base in range(0, count, BLOCK):
        tile = tiles_ptr + (first_tile + base + lane) * 3
        tl.store(tile, expert, mask=base + lane < count)
        tl.store(tile + 1, start + (base + lane) * TILE, mask=base + lane < count)
        tl.store(tile + 2, end, mask=base + lane < count)


def group_pairs(ids: Tensor, experts: int, tile_size: int) -> tuple[Tensor, Tensor]:
    """The pairs in the order of their experts, and tiles of that order: (expert, first, end)."""
    pairs, experts = ids.numel(), experts + 1  # the last stands for those of other ranks
    order, tiles = ids.new_empty(pairs), ids.new_empty(pairs // tile_size + experts, 3)
    warps = min(16, tile_size // 4)  # longer tiles go with more pairs
    _group_pairs[(experts,)](
        ids, order, tiles, pairs, tile_size, warps * 256, num_warps=warps, **EARLY
    )
    return order, tiles
