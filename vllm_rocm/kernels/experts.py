"""The experts of a layer as two GEMMs over (token, expert) pairs, and a sum.

The host never learns the routes. Triton's kernels and the native ones both run this way.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.arguments import PLAIN_EXPERTS, ExpertParams, Routes
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.gemm_tiles import most_ungrouped_tokens

SCRATCH_BYTES = 2**30  # a batch that would need more goes through in chunks


class Steps(NamedTuple):
    # (x, weight, bias, gate, *, pairs, order, table), to a row for each pair. x has a row for each
    # token or each pair. With no order, the table has each pair's expert.
    gemm: Callable[..., Tensor]
    weighted_sum: Callable[[Tensor, Tensor, Tensor], None]
    # (ids, experts), to the order and the table. None: each pair reads its expert by itself.
    group_pairs: Callable[[Tensor, int], tuple[Tensor, Tensor]] | None = None
    activate: Callable[..., Matrix] | None = None  # (gate, x, form), for FP8 inputs


def scratch_numbers(hidden: int, inner: int, quantizes: bool, reorders: bool) -> int:
    """Of the model's type, for each pair. Reordering takes an index for every input."""
    return hidden * (8 if reorders else 1) + inner * (3 if quantizes else 1)


def experts(
    x: Tensor,
    routes: Routes,
    gate_up: Matrix,
    down: Matrix,
    fp8: Fp8Config | None,
    params: ExpertParams = PLAIN_EXPERTS,
    *,
    steps: Steps,
    shares: int = 1,
) -> Tensor:
    """The weights are one of `shares` equal parts of the experts that routes choose from."""
    (tokens, top_k), (count, hidden, inner) = routes[0].shape, down.shape
    group = steps.group_pairs if tokens > most_ungrouped_tokens(count * shares, top_k) else None
    pair_numbers = scratch_numbers(hidden, inner, fp8 is not None, params.order is not None)
    # Equal chunks, each a multiple of 16 tokens so that its pointers stay aligned.
    chunks = -(-tokens * top_k * pair_numbers * x.itemsize // SCRATCH_BYTES)
    step, out = -(-tokens // (16 * chunks)) * 16, torch.empty_like(x)
    for first in range(0, tokens, step):
        part, ids, weights, target = (t[first : first + step] for t in (x, *routes, out))
        order, table = group(ids, count) if group else (None, ids.view(-1))
        gemm = partial(steps.gemm, pairs=ids.numel(), order=order, table=table)
        if params.order is not None:
            columns = params.order[ids.clamp(max=count - 1)].flatten(1).long()
            part = part.gather(1, columns).view(-1, hidden)
            del columns
        if fp8:  # a group of 128 would span several tiles, so the activation quantizes apart
            assert steps.activate is not None
            both = gemm(steps.activate(None, part, fp8), gate_up, params.gate_up_bias)
            activated = steps.activate(params.gate, both, fp8)
            del both
        else:
            activated = gemm(part, gate_up, params.gate_up_bias, params.gate)
        results = gemm(activated, down, params.down_bias)
        steps.weighted_sum(results.view(-1, top_k, hidden), weights, target)
        del activated, results
    return out


def weighted_sum_in_torch(parts: Tensor, weights: Tensor, out: Tensor) -> None:
    """For a card that Triton does not serve. A part of weight 0 may hold anything."""
    factors = weights.unsqueeze(2)
    out.copy_((parts * factors).masked_fill_(factors == 0, 0).sum(dim=1))
