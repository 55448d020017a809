"""Chooses each token's experts, and groups the (token, expert) pairs by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import Routes, Routing
from vllm_rocm.kernels.tiles import power_of_two
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs

_INF = tl.constexpr(float("inf"))
_LARGEST = tl.constexpr(3e38)


@triton.jit
def _in_best_groups(score: tl.tensor, GROUPS: tl.constexpr, KEPT: tl.constexpr) -> tl.tensor:
    """The scores of the other groups become minus infinity."""
    by_group = tl.reshape(score, [GROUPS, score.shape[0] // GROUPS])
    best, at = tl.max(by_group, 1, return_indices=True)
    is_best = tl.arange(0, by_group.shape[1])[None, :] == at[:, None]
    total, group = best + tl.max(tl.where(is_best, -_INF, by_group), 1), tl.arange(0, GROUPS)
    theirs, ours = total[None, :], total[:, None]
    ahead = (theirs > ours) | ((theirs == ours) & (group[None, :] < group[:, None]))
    stays = tl.sum(ahead.to(tl.int32), 1) < KEPT
    return tl.reshape(tl.where(stays[:, None], by_group, -_INF), score.shape)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Beside 1, a small power would lose its digits, so a series takes its logarithm."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    return tl.where(x > 0, x, 0.0) + tl.where(small < 1 / 16, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["first", "end"])
def _route(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    table_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    first: int,
    end: int,
    logits_stride: int,
    factor: float,
    LEAST_TOTAL: tl.constexpr,
    SHARES: tl.constexpr,
    SHARED: tl.constexpr,
    TOP_K: tl.constexpr,
    KEPT: tl.constexpr,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    expert = lane // GROUP_LANES * PER_GROUP + lane % GROUP_LANES
    real = (lane < GROUPS * GROUP_LANES) & (lane % GROUP_LANES < PER_GROUP)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + expert, mask=real, other=0.0)
    wait_for_inputs()
    if table_ptr is not None:  # a lane for each route, since a table may name an expert twice
        real = lane < TOP_K
        expert = tl.load(table_ptr + tl.load(token_ids_ptr + token) * TOP_K + lane, real, 0)
    logits_ptr += token * logits_stride
    score = tl.load(logits_ptr + expert, mask=real, other=-_INF).to(tl.float32)
    if SHARES == "sigmoid":
        share = tl.sigmoid(score)
    elif SHARES == "sqrtsoftplus":
        share = tl.sqrt(_softplus(score))
    else:
        share = tl.exp(score - tl.max(score))
        share /= tl.sum(share)
    if bias_ptr is not None:
        score = share + bias
    # Whatever the logits hold, every real expert outranks those that are taken or absent.
    score = tl.where(real, tl.where(score == score, tl.maximum(score, -_LARGEST), 0.0), -_INF)
    if KEPT < GROUPS:
        score = _in_best_groups(score, BLOCK // GROUP_LANES, KEPT)
    rank = tl.full([BLOCK], TOP_K, tl.int32) if table_ptr is None else lane
    for place in tl.static_range(TOP_K if table_ptr is None else 0):
        best = lane == tl.argmax(score, 0)
        rank, score = tl.where(best, place, rank), tl.where(best, -_INF, score)
    chosen = rank < TOP_K
    if LEAST_TOTAL is not None:
        share /= tl.maximum(tl.sum(tl.where(chosen, share, 0.0)), LEAST_TOTAL)
    if scales_ptr is not None:
        share *= tl.load(scales_ptr + expert, mask=real, other=0.0).to(tl.float32)
    held, row = (expert >= first) & (expert < end), token * (TOP_K + SHARED)
    tl.store(ids_ptr + row + rank, tl.where(held, expert, end) - first, mask=chosen)
    tl.store(weights_ptr + row + rank, tl.where(held, share * factor, 0.0), mask=chosen)
    if SHARED:
        tl.store(ids_ptr + row + TOP_K, end)
        tl.store(weights_ptr + row + TOP_K, 1.0)


def route(logits: Tensor, routing: Routing, token_ids: Tensor | None = None) -> Routes:
    assert logits.stride(1) == 1
    (tokens, experts), (groups, kept) = logits.shape, routing.groups
    ids = logits.new_empty(tokens, routing.top_k + routing.shared, dtype=torch.int32)
    weights, lanes = torch.empty_like(ids, dtype=torch.float32), power_of_two(experts // groups)
    _route[(tokens,)](
        *(logits, routing.bias, routing.scales, routing.table, token_ids, ids, weights),
        *(*(routing.held or (0, experts)), logits.stride(0), routing.factor),
        *(routing.least_total, routing.shares, int(routing.shared), routing.top_k),
        *(kept, groups, experts // groups, lanes, power_of_two(groups) * lanes),
        num_warps=1 + (experts > 512),  # one would spill on RDNA 3
        **EARLY,
    )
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
