"""Inputs and yardsticks for kernels, shared by the first-start check, tests and benchmarks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.arguments import AttentionKernel, AttentionParams, PagedBatch, SharedPrefixes
from vllm_rocm.kernels.decode_split import split_decodes
from vllm_rocm.kernels.encodings import fp8 as formats
from vllm_rocm.kernels.encodings.base import Matrix, times, viewed, widened
from vllm_rocm.kernels.prefix_split import PrefixGroup, split_prefixes
from vllm_rocm.kernels.tiles import PREFIX_QUERIES

CACHE_SCALES = (0.02, 0.05)


@dataclass(frozen=True)
class AttentionCase:
    query: Tensor
    cache: Tensor
    batch: PagedBatch
    params: AttentionParams

    def split(self, max_lens: Sequence[int], target_parts: int) -> "AttentionCase":
        """The same decode step, cut into other parts."""
        tables = split_decodes(
            np.array(max_lens, np.int32), self.batch.slots.cpu().numpy(), target_parts
        )
        parts, merges = (torch.from_numpy(table).to(self.cache.device) for table in tables)
        return replace(self, batch=replace(self.batch, parts=parts, merges=merges))

    def sharing(self, groups: Sequence[PrefixGroup], target_parts: int) -> "AttentionCase":
        """The same decode step, in which each group's rows begin with its first row's blocks."""
        batch, device = self.batch, self.cache.device
        table, slots = batch.block_table.clone(), batch.slots.cpu().numpy()
        for group in groups:
            blocks = -(-group.length // self.cache.shape[3])
            table[slots[group.rows], :blocks] = table[slots[group.rows[0]], :blocks].clone()
        per_tile = PREFIX_QUERIES // (self.query.shape[1] // self.cache.shape[2])
        split = split_prefixes(groups, slots, target_parts, per_tile)
        tables = split_decodes(batch.seq_lens.cpu().numpy(), slots, target_parts, split.heads)
        parts, merges, pieces, members = (
            torch.from_numpy(each).to(device) for each in (*tables, split.pieces, split.members)
        )
        shared = SharedPrefixes(pieces, members, split.most_results)
        batch = replace(batch, block_table=table, parts=parts, merges=merges, shared=shared)
        return replace(self, batch=batch)

    def two_way(self, run: int) -> "AttentionCase":
        """The same step with images of `run` tokens, and a little text after each."""
        batch = self.batch
        token = torch.arange(len(self.query), dtype=torch.int32, device=self.cache.device)
        row = torch.searchsorted(batch.query_starts[1:], token, right=True)
        left = batch.query_starts[row + 1] - 1 - token
        position = batch.seq_lens[row] - 1 - left
        ahead = (run - 1 - position % (run + 7)).clamp(min=0).minimum(left)
        params = replace(self.params, two_way=True)
        return replace(self, batch=replace(batch, ahead=ahead), params=params)

    def of_last_tokens(self) -> "AttentionCase":
        """The same step in a model's last layer."""
        lasts = self.batch.query_starts[1:] - 1
        return replace(self, query=self.query[lasts], batch=self.batch.of_last_tokens(lasts))

    def spread_over(self, cache: Tensor) -> "AttentionCase":
        """The same step in a larger cache, from its first block to its last."""
        spots = np.linspace(0, cache.shape[1] - 1, self.cache.shape[1]).round().astype(np.int32)
        blocks = torch.from_numpy(spots).to(cache.device)
        formats.as_bytes(cache)[:, blocks] = formats.as_bytes(self.cache)
        batch = replace(self.batch, block_table=blocks[self.batch.block_table])
        return replace(self, cache=cache, batch=batch)

    def run_prefixes(self, kernel: Callable[..., None]) -> tuple[Tensor, Tensor]:
        """Must come before `run`. The results that no piece writes are NaN."""
        assert self.batch.shared is not None
        for each in (results := self.batch.shared.results(self.query)):
            each.fill_(math.nan)
        kernel(self.query, self.cache, self.batch, self.params)
        return results

    def run(self, *kernels: AttentionKernel) -> Tensor:
        """The output starts as NaN, so that a row that no kernel writes shows."""
        out = self.query.new_full(self.query.shape, math.nan)
        for kernel in kernels:
            kernel(self.query, self.cache, replace(self.batch, memo={}), self.params, out)
        return out


def attention_case(
    cache: Tensor,
    heads: int,
    seq_lens: Sequence[int],
    query_lens: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    window: int = 0,
    alibi: bool = False,
    sinks: bool = False,
    cap: float | None = None,
    target_parts: int = 16,
    blocks: Sequence[int] | None = None,
    table_shape: tuple[int, int] | None = None,
    seed: int = 0,
    need: CacheNeed | None = None,  # of the cache, if it is compressed
) -> AttentionCase:
    """Write sequences into `blocks` of the cache, by default shuffled ones.

    The places of those blocks that no query may see are NaN. Without `query_lens`, every row
    decodes. `target_parts` is from `parts_to_fill`. An FP8 cache needs the queries' `dtype`.
    """
    _, num_blocks, kv_heads, entries, size = cache.shape
    block_size, every = (need.block_size, need.every) if need else (entries, 1)
    device, rng = cache.device, np.random.default_rng(seed)
    generator = torch.Generator(device).manual_seed(seed)
    scales = CACHE_SCALES if cache.itemsize == 1 else (1.0, 1.0)
    divisors = torch.tensor(scales, dtype=torch.float32, device=device).view(2, 1, 1, 1, 1)
    lens = np.array(seq_lens, np.int32)
    new = np.ones_like(lens) if query_lens is None else np.array(query_lens, np.int32)
    needed = -(-lens // block_size)
    chosen = rng.permutation(num_blocks) if blocks is None else np.array(blocks)
    table = np.zeros(table_shape or (len(lens), -(-int(needed.max()) // 16) * 16), np.int32)
    slots = rng.permutation(len(lens)).astype(np.int32)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype or cache.dtype)

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int32)).to(device)

    for slot, length, count, end, held in zip(
        slots, lens, new, needed.cumsum(), needed, strict=True
    ):
        table[slot, :held] = chosen[end - held : end]
        kv = random(2, held * entries, kv_heads, size)
        kv[:, length // every * -(-every // block_size) :] = math.nan
        kv[:, : max(0, length - count + 1 - window) if window else 0] = math.nan
        paged = kv.view(2, held, entries, kv_heads, size).transpose(2, 3)
        if cache.itemsize == 1:
            paged = formats.narrow(paged / divisors, cache.dtype)
        formats.as_bytes(cache)[:, on_device(table[slot, :held])] = formats.as_bytes(paged)

    decodes = int(np.count_nonzero(new == 1))
    parts, merges = split_decodes(lens[:decodes], slots[:decodes], target_parts)
    starts = np.concatenate([[0], new.cumsum()])
    batch = PagedBatch(
        on_device(table),
        on_device(slots),
        on_device(lens),
        on_device(starts),
        decodes,
        on_device(parts),
        on_device(merges),
        prompt_sizes=list(zip(new[decodes:].tolist(), seq_lens[decodes:], strict=True)),
    )
    slopes = 2 ** (-8 * torch.arange(1, heads + 1, device=device) / heads) if alibi else None
    query = random(int(starts[-1]), heads + 2 * kv_heads, size)[:, :heads]  # strided, as in a model
    sink_scores = random(heads).float() + 3 if sinks else None
    params = AttentionParams(size**-0.5, window, slopes, scales, sink_scores, cap)
    return AttentionCase(query, cache, batch, params)


def on_fp8_grid(x: Tensor, fp8: Fp8Config | None) -> Tensor:
    """Numbers that quantizing leaves alone, so that only the later roundings count."""
    return formats.quantize_blocks(x, 1, fp8).widened().to(x.dtype) if fp8 else x


def copy_of(weight: Matrix) -> Matrix:
    """With its padding."""
    return viewed(weight, lambda x: x.new_empty_strided(x.shape, x.stride()).copy_(x))


def exact_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In float32, so that the vendor's 16-bit GEMM is checked like any other."""
    out = times(x.float(), weight)
    return out if bias is None else out + bias


def relative_error(actual: Matrix, expected: Matrix) -> float:
    """The worst row's. One wrong token must not hide among many right ones; NaN counts as inf."""
    actual, expected = widened(actual).flatten(1), widened(expected).flatten(1)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return float(errors.nan_to_num(math.inf, math.inf).max())


# The most `relative_error` that rounding explains, by the name of the type.
TOLERANCE = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.2e-2}
FP8_TOLERANCE = 2**-4  # of what was rounded to FP8 once, beside the exact result
