"""The operations that layers call, and the arguments that all of their kernels share.

The KV cache of a layer is [2, blocks, KV heads, block size, head size]: keys, then values. Places
that no token has been written to may hold anything, NaN included.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vllm_rocm.config import ModelShape
from vllm_rocm.plan import Sampling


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


def encode_settings(sampling: Sampling) -> NDArray[np.int32]:
    row = np.zeros(len(Setting), np.int32)
    floats, unsigned = row.view(np.float32), row.view(np.uint32)
    floats[Setting.TEMPERATURE] = sampling.temperature
    floats[Setting.TOP_P] = sampling.top_p
    floats[Setting.MIN_P] = sampling.min_p
    row[Setting.TOP_K] = sampling.top_k
    unsigned[Setting.SEED_HIGH], unsigned[Setting.SEED_LOW] = divmod(sampling.seed, 2**32)
    return row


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


@dataclass
class KernelUse:
    """What one model asks of its kernels. Its layers fill in the rest as they are built."""

    shape: ModelShape  # with one rank's heads
    block_size: int
    weights: set[tuple[int, int]] = field(default_factory=set)  # (outputs, inputs) of each GEMM
    windows: set[int] = field(default_factory=set)
    head_norm: bool = False
    mlp_size: int = 0
