"""The operations that layers call, and the arguments that all of their kernels share.

The KV cache of a layer is [2, blocks, KV heads, block size, head size]: keys, then values. Places
that no token has been written to may hold anything, NaN included.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from torch import Tensor


@dataclass(slots=True)
class PagedBatch:
    """One step's sequences, a row each. The rows that compute a single token come first."""

    block_table: Tensor  # int32 [slots, blocks]
    slots: Tensor  # int32 [rows]
    seq_lens: Tensor  # int32 [rows], this step's tokens included
    query_starts: Tensor  # int32 [rows + 1]
    num_decodes: int
    parts: Tensor  # int32 [n, 4] and
    merges: Tensor  # int32 [m, 4], both from `split_decodes`
    memo: dict[Any, Any] = field(default_factory=dict)  # what a kernel keeps from layer to layer


@dataclass(frozen=True, slots=True)
class AttentionParams:
    scale: float
    window: int = 0  # a token sees itself and window - 1 tokens before it; 0: all
    alibi_slopes: Tensor | None = None  # float32 [heads]


@dataclass(frozen=True, slots=True)
class HeadNorm:
    """RMS norm of each query head and key head, before the rotation."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float


class Setting(IntEnum):
    """The columns of a slot's sampler settings. Floats are stored as their int32 bits."""

    TEMPERATURE = 0
    TOP_P = 1
    MIN_P = 2
    TOP_K = 3
    SEED_LOW = 4
    SEED_HIGH = 5


NO_TOKEN = -1  # sampled from logits that hold NaN or +inf, or nothing but -inf

# (query [tokens, heads, size], cache, batch, params, out): fills the rows of its phase in out.
Attention = Callable[[Tensor, Tensor, PagedBatch, AttentionParams, Tensor], None]


@dataclass(frozen=True, slots=True)
class Kernels:
    """One kernel for each operation. The functions in `reference` define them."""

    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    rms_norm: Callable[[Tensor, Tensor, float, Tensor | None], Tensor]
    rope_and_cache: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, HeadNorm | None], None]
    prefill_attention: Attention
    decode_attention: Attention
    silu_and_mul: Callable[[Tensor], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
