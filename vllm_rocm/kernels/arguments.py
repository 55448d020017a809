"""The arguments that all kernels of an operation share.

The KV cache of a layer is [2, blocks, KV heads, block size, head size]: keys, then values. Places
that no token has been written to may hold anything, NaN included. It is in the model's type or FP8.
Other layers may lie between its blocks, so its first two strides are any number of heads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_rocm.kernels.encodings.fp8 import value_if_read_as_fn
from vllm_rocm.plan import Sampling


def head_rows(cache: Tensor) -> tuple[Tensor, int, int]:
    """A row for each head of each token, and the rows to the values and to the next block."""
    size = cache.shape[4]
    to_values, to_next = cache.stride(0) // size, cache.stride(1) // size
    count = to_values + (cache.shape[1] - 1) * to_next + cache.shape[2] * cache.shape[3]
    return cache.as_strided((count, size), (size, 1)), to_values, to_next


@dataclass(slots=True)
class SharedPrefixes:
    """Leading blocks that are read once for several rows. The tables are from `split_prefixes`."""

    pieces: Tensor
    members: Tensor
    most_results: int
    _results: dict[tuple[int, ...], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def results(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """Attention over a piece [results, heads, size], and the base-2 logarithm of its weight."""
        if (size := (self.most_results, *query.shape[1:])) not in self._results:
            empty = partial(query.new_empty, dtype=torch.float32)
            self._results[size] = empty(size), empty(size[:2])
        return self._results[size]


@dataclass(slots=True)
class PagedBatch:
    """One step's sequences, a row each. The rows that compute a single token come first."""

    block_table: Tensor  # int32 [slots, blocks]
    slots: Tensor  # int32 [rows]
    seq_lens: Tensor  # int32 [rows], this step's tokens included
    query_starts: Tensor  # int32 [rows + 1]
    num_decodes: int
    parts: Tensor  # int32 [n, 8] and
    merges: Tensor  # int32 [m, 4], both from `split_decodes`
    shared: SharedPrefixes | None = None
    # On the host, for each row after the decodes: its new tokens, and a bound of its length.
    prompt_sizes: Sequence[tuple[int, int]] = ()
    # int32 [tokens]: how many later tokens of its own chunk each one sees, in two-way layers.
    ahead: Tensor | None = None
    # In a graph with prompts, any row may have no token, and `prompt_sizes` is empty.
    has_idle_rows: bool = False
    memo: dict[Any, Any] = field(default_factory=dict)  # what a kernel keeps from layer to layer

    def room_for_parts(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """For each part's attention [heads, size], and the base-2 logarithm of its weight."""
        results = query.new_empty(self.parts.shape[0], *query.shape[1:], dtype=torch.float32)
        return results, results.new_empty(results.shape[:2])

    def of_last_tokens(self, lasts: Tensor) -> "PagedBatch":
        """For queries that are each row's last alone, which were at these indices."""
        return replace(
            self,
            query_starts=torch.arange(len(lasts) + 1, dtype=torch.int32, device=lasts.device),
            prompt_sizes=[(1, length) for _, length in self.prompt_sizes],
            ahead=None if self.ahead is None else self.ahead[lasts],
            memo={},
        )


@dataclass(frozen=True, slots=True)
class AttentionParams:
    scale: float
    window: int = 0  # a token sees itself and window - 1 tokens before it; 0: all
    alibi_slopes: Tensor | None = None  # float32 [heads]
    cache_scales: tuple[float, float] = (1.0, 1.0)  # what multiplies FP8 keys, and FP8 values
    sinks: Tensor | None = None  # float32 [heads]: the score of one more key, whose value is zero
    cap: float | None = None  # a score becomes cap * tanh(score / cap)
    two_way: bool = False  # it heeds `PagedBatch.ahead`. A window still bounds only the past.

    def folded_scales(self, cache: Tensor) -> tuple[float, float]:
        """Of the scores and of the result, for a kernel that reads FP8 as unscaled e4m3fn."""
        byte, (key, value) = value_if_read_as_fn(cache.dtype), self.cache_scales
        return self.scale * key * byte, value * byte


@dataclass(frozen=True, slots=True)
class HeadNorm:
    """RMS norm of each query head and key head, before the rotation."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float
    offset: float = 0.0  # is added to the weights
    of_values: bool = False  # too, with no weight


@dataclass(frozen=True, slots=True)
class FoldedNorm:
    """A residual add and RMS norm that a GEMM applies to its input."""

    weight: Tensor
    eps: float
    residual: Tensor | None
    stream: Tensor  # takes the sum, if there is a residual. That is still being read.
    offset: float = 0.0  # added to the weight in float32


@dataclass(frozen=True, slots=True)
class Sandwich:
    """The RMS norms on both sides of a residual add."""

    branch_weight: Tensor  # for what is added
    stream_weight: Tensor  # for the sum
    scalar: Tensor  # [1], multiplies the sum itself
    eps: float
    offset: float = 0.0  # is added to the weights


@dataclass(frozen=True, slots=True)
class Hyper:
    """A hyper-connection. It has logits of three kinds: to read, to write, and to mix streams."""

    weight: Tensor  # float32 [logits, streams * size], like the next two in type
    scales: Tensor  # of each kind
    bias: Tensor
    gain: Tensor  # of the RMS norm after it
    norm_eps: float
    eps: float
    rounds: int
    halves: Tensor  # the weight as a sum of two in the model's type, one under the other

    def split_weight(self) -> None:
        high, low = self.halves.chunk(2)
        low.copy_(self.weight - high.copy_(self.weight))

    @property
    def is_last(self) -> bool:
        """It only reads."""
        return len(self.weight) * len(self.gain) == self.weight.shape[1]


@dataclass(frozen=True, slots=True)
class RopeParams:
    norm: HeadNorm | None = None
    interleaved: bool = False  # a dimension turns with its neighbour, not with the other half's
    cache_scales: tuple[float, float] = (1.0, 1.0)


Shares = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True, slots=True)
class Routing:
    """A token's experts have the largest shares, which become their weights."""

    top_k: int
    least_total: float | None  # weights are divided by their sum, or this if more; None: not
    bias: Tensor | None = None  # float32 [experts], added to the shares for the choice alone
    # The first and the end of this rank's experts. Routes count from the first. One to any other
    # expert has weight 0, and the id after the last.
    held: tuple[int, int] | None = None  # None: all
    scales: Tensor | None = None  # [experts], the last factors of their weights
    shares: Shares = "softmax"  # what makes them of the logits
    groups: tuple[int, int] = (1, 1)  # equal runs of experts, and how many of them a token may use
    factor: float = 1.0  # of every weight
    shared: bool = False  # a last route, of weight 1, goes to the expert after all the others
    table: Tensor | None = None  # int32 [vocabulary, top k]: a token's id alone picks its experts


class Gate(NamedTuple):
    """How a gate and an up projection become one.

    `clamped` caps the gate at the limit, and keeps the up projection within it on both sides. It
    then gives (up + shift) * gate * sigmoid(alpha * gate).

    `soft` gives limit * tanh(gate / limit) * sigmoid(gate) * up. It bounds the up projection by a
    tanh too, if that has a limit.
    """

    kind: Literal["silu", "gelu", "clamped", "soft"]
    limit: float = 0.0
    alpha: float = 1.0
    shift: float = 0.0
    up_limit: float = 0.0


SILU, GELU = Gate("silu"), Gate("gelu")


@dataclass(frozen=True, slots=True)
class ExpertParams:
    gate: Gate = SILU
    gate_up_bias: Tensor | None = None  # [experts, outputs], like the next
    down_bias: Tensor | None = None
    order: Tensor | None = None  # int32 [experts, hidden]: in which each one takes its input


PLAIN_EXPERTS = ExpertParams()


class Angles(NamedTuple):
    """In float32. They turn the leading dimensions of a head."""

    cos: Tensor  # [tokens, half of those dimensions]
    sin: Tensor
    query_factor: Tensor | None = None  # [tokens], for the whole query


Rotation = Literal["halves", "interleaved"] | None
Routes = tuple[Tensor, Tensor]  # int32 experts and float32 weights, both [tokens, top k]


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
AttentionKernel = Callable[[Tensor, Tensor, PagedBatch, AttentionParams, Tensor], None]
