"""Stateless sampling: the kept token with the largest scaled logit plus Gumbel noise wins.

The noise is a function of (seed, position, token) alone, so batching and preemption cannot
change a sample. Tokens that tie at the edge of top-k or top-p are all kept.
"""

import math

import torch
from torch import Tensor

from vllm_rocm.kernels.interface import NO_TOKEN, Setting

_ROWS_AT_ONCE = 64  # bounds the scratch memory


def sample(logits: Tensor, settings: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
    """One int32 token for each row of logits. Row i uses settings[slots[i]]."""
    settings = settings[slots]
    top, tokens = logits.max(dim=-1)
    usable = top.isfinite()
    random = (settings[:, Setting.TEMPERATURE].view(torch.float32) > 0) & usable
    for rows in random.nonzero()[:, 0].split(_ROWS_AT_ONCE) if random.any() else ():
        tokens[rows] = _draw(logits[rows].float(), settings[rows], positions[rows])
    return tokens.where(usable, NO_TOKEN).int()


def _draw(logits: Tensor, settings: Tensor, positions: Tensor) -> Tensor:
    floats = settings.view(torch.float32)
    temperature, top_p, min_p = (
        floats[:, column, None] for column in (Setting.TEMPERATURE, Setting.TOP_P, Setting.MIN_P)
    )
    top = logits.amax(dim=-1, keepdim=True)
    scaled = (logits - top) * temperature.reciprocal()
    kept = scaled >= min_p.log()
    top_k = settings[:, Setting.TOP_K, None].long()
    if most := int(top_k.max()):
        kth = logits.topk(most).values.gather(1, (top_k - 1).clamp(min=0))
        kept &= (logits >= kth) | (top_k == 0)
    scaled.masked_fill_(~kept, -math.inf)
    mass = scaled.exp()
    limit = (top_p * mass.sum(dim=-1, keepdim=True)).where(top_p < 1, math.inf)
    scores = scaled + _gumbel(settings, positions, logits.shape[1])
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
    bits = _shift(_mix(_mix(tokens + first) ^ second), 1)
    # Small uniforms give the large noise, and there float32 has all 31 bits.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, in wrapping int32."""
    x = (x ^ _shift(x, 16)).mul_(0x85EBCA6B - 2**32)
    x = x.bitwise_xor_(_shift(x, 13)).mul_(0xC2B2AE35 - 2**32)
    return x.bitwise_xor_(_shift(x, 16))


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits).bitwise_and_(2 ** (32 - bits) - 1)
