"""Stateless sampling: the kept token with the largest scaled logit plus Gumbel noise wins.

The noise is a function of (seed, position, token) alone, so batching and preemption cannot
change a sample. Tokens that tie at the edge of top-k or top-p are all kept.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.kernels.arguments import NO_TOKEN, Setting, encode_settings
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.plan import Sampling

_PROBED = (
    Sampling(),
    Sampling(temperature=0.7, seed=1),
    Sampling(temperature=1.0, top_p=0.5, seed=2**63),
    Sampling(temperature=1.5, top_k=20, top_p=0.9, min_p=0.01, seed=3),
)
# Rows drawn at once. A CPU is fastest while they stay in its cache.
_GPU_ROWS, _CPU_ROWS = 64, 4


@dataclass(frozen=True)
class Sample(Operation):
    vocab_size: int

    NAME = "sample"
    TRITON_FLAG = "triton_sampler"
    EXACT = True

    @staticmethod
    def reference(logits: Tensor, settings: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """One int32 token for each row of logits. Row i uses settings[slots[i]]."""
        settings = settings[slots]
        top, tokens = logits.max(dim=-1)
        usable = top.isfinite()
        random = (settings[:, Setting.TEMPERATURE].view(torch.float32) > 0) & usable
        at_once = _CPU_ROWS if logits.is_cpu else _GPU_ROWS
        for rows in random.nonzero()[:, 0].split(at_once) if random.any() else ():
            tokens[rows] = _draw(logits[rows].float(), settings[rows], positions[rows])
        return tokens.where(usable, NO_TOKEN).int()

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.sampler import sample

        return sample

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        table = np.zeros((len(_PROBED), 16), np.int32)  # aligned like the slot tables
        for row, values in zip(table, map(encode_settings, _PROBED), strict=True):
            row[: len(values)] = values
        settings = torch.from_numpy(table).to(inputs.device)

        def arguments(rows: int) -> tuple[Tensor, ...]:
            positions = torch.arange(rows, dtype=torch.int32, device=inputs.device)
            logits = inputs.random(rows, self.vocab_size) * 3
            return logits, settings, positions % len(_PROBED), positions

        def outputs(kernel: Kernel) -> list[Tensor]:
            logits, *rest = arguments(8)
            logits[-1, -1] = math.nan
            return [kernel(x, *rest)[:, None] for x in (logits, logits.float())]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            logits, *rest = arguments(128)
            return [partial(kernel, logits, *rest)], logits.nbytes

        return Probe(outputs, timed, tolerance=0.0)

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        return [returned[:, None]]


def _draw(logits: Tensor, settings: Tensor, positions: Tensor) -> Tensor:
    floats = settings.view(torch.float32)
    temperature, top_p, min_p = (
        floats[:, column, None] for column in (Setting.TEMPERATURE, Setting.TOP_P, Setting.MIN_P)
    )
    top = logits.amax(dim=-1, keepdim=True)
    scaled = (logits - top).mul_(temperature.reciprocal())
    if min_p.any():
        scaled.masked_fill_(scaled < min_p.log(), -math.inf)
    top_k = settings[:, Setting.TOP_K, None].long()
    if largest_k := int(top_k.max()):
        kth = logits.topk(largest_k).values.gather(1, (top_k - 1).clamp(min=0))
        scaled.masked_fill_(logits < kth.where(top_k > 0, -math.inf), -math.inf)
    scores = _gumbel(settings, positions, logits.shape[1]).add_(scaled)
    if (top_p == 1).all():
        return scores.argmax(dim=-1)
    mass = scaled.exp_()
    limit = (top_p * mass.sum(dim=-1, keepdim=True)).where(top_p < 1, math.inf)
    # Top-p without a sort. A winner outside the nucleus rules out all that is no likelier, and a
    # winner inside it has beaten all the rest of it.
    while True:
        winner = scores.argmax(dim=-1, keepdim=True)
        value = logits.gather(1, winner)
        likelier = logits > value
        outside = ((mass * likelier).sum(dim=-1, keepdim=True) >= limit) & (value < top)
        if not outside.any():
            return winner[:, 0]
        scores.masked_fill_(outside & ~likelier, -math.inf)


def _gumbel(settings: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    first = _mix(settings[:, Setting.SEED_LOW] + _mix(positions.int()))[:, None]
    # Mixed apart from `first`: were it _mix(first + small), that token's noise would cancel.
    second = _mix(settings[:, Setting.SEED_HIGH, None] + _mix(~first))
    tokens = torch.arange(vocab_size, dtype=torch.int32, device=settings.device)
    bits = _shift(_mix(_mix(tokens + first).bitwise_xor_(second)), 1)
    # Small uniforms give the large noise, and there float32 has all 31 bits.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, in wrapping int32."""
    x = _shift(x, 16).bitwise_xor_(x).mul_(0x85EBCA6B - 2**32)
    x = x.bitwise_xor_(_shift(x, 13)).mul_(0xC2B2AE35 - 2**32)
    return x.bitwise_xor_(_shift(x, 16))


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits).bitwise_and_(2 ** (32 - bits) - 1)
