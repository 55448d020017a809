"""A step's tokens as decoding rows, for short prompts, or if each token chooses its keys."""

import numpy as np
import torch

from vllm_rocm.kernels.arguments import PagedBatch
from vllm_rocm.kernels.decode_split import split_decodes
from vllm_rocm.kernels.transfer import upload

_MOST_QUERIES = 2**15  # (token, head) pairs at once, which bounds the scratch memory


def slots_and_lens(batch: PagedBatch, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Of each token: int32 [tokens]. Its length is the number of keys that it sees."""
    if tokens == batch.num_decodes:
        return batch.slots, batch.seq_lens
    if slots_and_lens not in batch.memo:
        ends = batch.query_starts[1:]
        token = torch.arange(1, tokens + 1, dtype=torch.int32, device=ends.device)
        row = torch.searchsorted(ends, token)
        batch.memo[slots_and_lens] = batch.slots[row], token + (batch.seq_lens - ends)[row]
    found: tuple[torch.Tensor, torch.Tensor] = batch.memo[slots_and_lens]
    return found


def token_rows(
    batch: PagedBatch, count: int, heads: int, top_k: int, target_parts: int
) -> list[tuple[slice, PagedBatch]]:
    """For the first `count` tokens, which are the decodes or all. `top_k` bounds what one reads."""
    rows = [(slice(0, batch.num_decodes), batch)] if batch.num_decodes else []
    if count == batch.num_decodes:
        return rows
    if __name__ not in batch.memo:
        counts, lengths = np.array(batch.prompt_sizes, np.int32).T
        owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
        lens = (np.arange(len(owners)) + 1 + (lengths - counts.cumsum())[owners]).astype(np.int32)
        at_once, slots = max(1, _MOST_QUERIES // heads), batch.slots[batch.num_decodes :]
        for first in range(0, len(owners), at_once):
            own, seen = owners[first : first + at_once], lens[first : first + at_once]
            tables = own, seen, *split_decodes(np.minimum(seen, top_k or seen), own, target_parts)
            owner, seq_lens, parts, merges = (upload(each, slots.device) for each in tables)
            parts[:, 1] = slots[parts[:, 1]]
            starts = torch.arange(len(own) + 1, dtype=torch.int32, device=slots.device)
            made = PagedBatch(
                batch.block_table, slots[owner], seq_lens, starts, len(own), parts, merges
            )
            start = batch.num_decodes + first
            rows.append((slice(start, start + len(own)), made))
        batch.memo[__name__] = rows
    found: list[tuple[slice, PagedBatch]] = batch.memo[__name__]
    return found
