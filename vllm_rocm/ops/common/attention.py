"""What the operations on the KV cache share. Probes reach its first and last blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.config import DTYPE_BYTES
from vllm_rocm.kernels.capture import copies_to_outlast_caches
from vllm_rocm.kernels.cases import AttentionCase, attention_case
from vllm_rocm.kernels.decode_split import MAX_PARTS_PER_ROW, parts_to_fill
from vllm_rocm.kernels.tiles import padded
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup

_MAX_ROW_BYTES = 1024  # heads of 512, or of 256 in float32
_MAX_HEADS_PER_KV_HEAD = 64
_LONGEST_WINDOW = 32768  # whose edge is checked
_PROBE_CAP = 2.0  # a model's own is too high to change a probe's scores
Lengths = Sequence[int]


@dataclass(frozen=True)
class CacheOperation(Operation):
    heads: int  # of queries, on one rank
    cache: CacheNeed

    @property
    def variant(self) -> str:
        return f"{self.heads}x{self.cache.kv_heads}x{self.cache.head_size}"

    def empty_cache(self, inputs: Inputs, blocks: int) -> Tensor:
        dtype = getattr(torch, self.cache.dtype)
        return torch.empty(self.cache.shape(blocks), device=inputs.device, dtype=dtype)

    def far_places(self, inputs: Inputs) -> Tensor:
        """The first, the middle and the last of a `large_cache`."""
        last = inputs.cache_blocks * self.cache.block_size - 1
        return torch.tensor(sorted({0, last // 2, last}), device=inputs.device)

    def large_cache(self, inputs: Inputs, blocks: int = 0) -> Tensor:
        """Its blocks are as many and as far apart as in the real one, which may fill the GPU."""
        dtype, (_, count, *block) = getattr(torch, self.cache.dtype), self.cache.shape(blocks)
        rows = max(math.prod(block[:2]), inputs.lane_bytes // (2 * block[2] * dtype.itemsize))
        shape = 2, max(count, inputs.cache_blocks), rows, block[2]
        lane = torch.empty(shape, device=inputs.device, dtype=dtype)
        return torch.unflatten(lane[:, :, : math.prod(block[:2])], 2, block[:2])


@dataclass(frozen=True)
class Attention(CacheOperation):
    """Its kernels take the query [tokens, heads, size], the cache, the batch and the params."""

    window: int = 0
    alibi: bool = False
    sinks: bool = False
    cap: float | None = None

    @property
    def heads_per_kv_head(self) -> int:
        return self.heads // self.cache.kv_heads

    @property
    def row_bytes(self) -> int:
        """Of one head in a Triton tile."""
        return padded(self.cache.head_size) * DTYPE_BYTES[self.dtype]

    @property
    def has_widest_heads(self) -> bool:
        """Their queries and results do not both fit in the registers of a wave."""
        return self.cache.head_size > 256

    def suits_triton(self, setup: Setup) -> bool:
        return (
            setup.runs_triton(self.dtype)
            and self.row_bytes <= _MAX_ROW_BYTES
            and self.heads_per_kv_head <= _MAX_HEADS_PER_KV_HEAD
        )

    def past_the_window(self, length: int) -> int:
        return length + min(self.window, _LONGEST_WINDOW)

    def case(
        self, inputs: Inputs, lens: Lengths, query_lens: Lengths | None = None
    ) -> AttentionCase:
        """In a cache that it fills."""
        blocks = sum(-(-length // self.cache.block_size) for length in lens)
        return attention_case(
            *(self.empty_cache(inputs, blocks), self.heads, lens, query_lens),
            dtype=inputs.dtype,
            window=self.window,
            alibi=self.alibi,
            sinks=self.sinks,
            cap=self.cap and _PROBE_CAP,
            target_parts=self.target_parts(inputs),
            need=self.cache,
        )

    def split_cases(self, inputs: Inputs, lens: Lengths) -> list[AttentionCase]:
        """A decoding step with this card's split, with none, and with the finest.

        A large card cuts short contexts so finely that no loop would repeat.
        """
        case = self.case(inputs, lens)
        return [case, case.split(lens, 1), case.split([2**20, *lens[1:]], MAX_PARTS_PER_ROW)]

    def spread(self, inputs: Inputs, case: AttentionCase) -> AttentionCase:
        return case.spread_over(self.large_cache(inputs, case.cache.shape[1]))

    def outputs(
        self, inputs: Inputs, cases: Sequence[AttentionCase], kernel: Kernel
    ) -> list[Tensor]:
        """There may be room for only one large cache at a time."""
        return [self.spread(inputs, case).run(kernel) for case in cases]

    def probe_on(self, inputs: Inputs, cases: Sequence[AttentionCase], typical: Lengths) -> Probe:
        """The cases are checked. A decoding step of the `typical` contexts is timed."""

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            case = self.case(inputs, typical)
            out = case.query.new_empty(case.query.shape)
            calls: Calls = [
                partial(kernel, case.query, cache, case.batch, case.params, out)
                for cache in clones_of(case.cache, 16)
            ]
            return calls, case.cache.nbytes + 2 * out.nbytes

        return Probe(partial(self.outputs, inputs, cases), timed, inputs.tolerance)

    def target_parts(self, inputs: Inputs) -> int:
        return parts_to_fill(inputs.spec, self.cache.kv_heads)


def clones_of(cache: Tensor, limit: int) -> list[Tensor]:
    more = copies_to_outlast_caches(cache.nbytes, limit) - 1
    return [cache, *(cache.clone() for _ in range(more))]
