"""Hyper-connections. One kernel renews the streams, and a router's multiplies runs of them. The
last adds those products up, and makes the branch's input beside the mixture that is to follow it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import Hyper
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs
from vllm_rocm.kernels.triton.router import products_in_runs

_COLUMNS = 1024  # of a program


@triton.jit
def _renew_streams(
    streams_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    mixture_ptr: tl.tensor,
    out_ptr: tl.tensor,
    STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at, inside = token * (STREAMS * SIZE) + column, column < SIZE
    stream = tl.arange(0, STREAMS)
    shares = mixture_ptr + token * (STREAMS * STREAMS + STREAMS) + stream
    x = tl.load(branch_ptr + token * SIZE + column, inside)
    x *= tl.load(shares + STREAMS * STREAMS)[:, None]
    for old in tl.static_range(STREAMS):
        before = tl.load(streams_ptr + at + old * SIZE, inside)
        x += before * tl.load(shares + old * STREAMS)[:, None]
    tl.store(out_ptr + stream[:, None] * SIZE + at, x, inside)


@triton.jit
def _logits(
    products_ptr: tl.tensor, logit: tl.tensor, RUNS: tl.constexpr, LOGITS: tl.constexpr
) -> tl.tensor:
    """Each run has two rows of products, one for either half of the weights' digits."""
    row = tl.arange(0, triton.next_power_of_2(2 * RUNS))[:, None]
    return tl.sum(tl.load(products_ptr + row * LOGITS + logit, row < 2 * RUNS, 0.0), 0)


@triton.jit
def _hyper_gates(
    streams_ptr: tl.tensor,
    products_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    out_ptr: tl.tensor,
    mixture_ptr: tl.tensor,
    norm_eps: float,
    eps: float,
    STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
    RUNS: tl.constexpr,
    LOGITS: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, kind = tl.program_id(0).to(tl.int64), tl.program_id(1)  # gates to read, or to write
    own, column = tl.arange(0, STREAMS), tl.arange(0, triton.next_power_of_2(SIZE))
    at, inside = (token * STREAMS + own[:, None]) * SIZE + column, column < SIZE
    streams = tl.load(streams_ptr + at, inside, 0.0).to(tl.float32)
    products_ptr += token * (2 * RUNS * LOGITS)
    gates = _logits(products_ptr, kind * STREAMS + own, RUNS, LOGITS) * tl.load(scales_ptr + kind)
    factor = tl.rsqrt(tl.sum(tl.sum(streams * streams, 0)) / (STREAMS * SIZE) + norm_eps)
    gates = tl.sigmoid(gates * factor + tl.load(bias_ptr + kind * STREAMS + own))
    if kind == 0:
        x = tl.sum(streams * (gates + eps)[:, None], 0)
        x *= tl.rsqrt(tl.sum(x * x) / SIZE + norm_eps) * tl.load(gain_ptr + column, inside)
        tl.store(out_ptr + token * SIZE + column, x, inside)
    elif mixture_ptr is not None:
        pair = tl.arange(0, STREAMS * STREAMS)
        logits = _logits(products_ptr, 2 * STREAMS + pair, RUNS, LOGITS) * tl.load(scales_ptr + 2)
        mix = tl.reshape(
            logits * factor + tl.load(bias_ptr + 2 * STREAMS + pair), [STREAMS, STREAMS]
        )
        mix = tl.exp(mix - tl.max(mix, 1)[:, None])
        mix = mix / tl.sum(mix, 1)[:, None] + eps
        for turn in tl.static_range(2 * ROUNDS - 1):
            mix *= 1 / (tl.sum(mix, turn % 2, keep_dims=True) + eps)
        mixture = mixture_ptr + token * (STREAMS * STREAMS + STREAMS)
        tl.store(mixture + pair, tl.reshape(mix, pair.shape))
        tl.store(mixture + STREAMS * STREAMS + own, 2 * gates)


def hyper_mix(
    streams: Tensor, branch: Tensor | None, mixture: Tensor | None, how: Hyper, *, tiles: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    assert streams.is_contiguous()
    tokens, count, size = streams.shape
    if branch is not None:
        assert branch.is_contiguous()
        old, streams, grid = streams, torch.empty_like(streams), (tokens, -(-size // _COLUMNS))
        _renew_streams[grid](old, branch, mixture, streams, count, size, _COLUMNS, **EARLY)
    run = 1024 if tiles <= 16 else size
    products = products_in_runs(streams.flatten(1), how.halves, tiles, run)
    out = streams.new_empty(tokens, size)
    mixture = None if how.is_last else products.new_empty(tokens, count + 1, count)
    _hyper_gates[tokens, 1 if how.is_last else 2](
        *(streams, products, how.scales, how.bias, how.gain, out, mixture, how.norm_eps, how.eps),
        *(count, size, products.shape[1], len(how.weight), how.rounds),
        num_warps=8 if size <= 4096 else 16,
        **EARLY,
    )
    return out, streams, mixture
