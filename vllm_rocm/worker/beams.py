"""Chooses the next beams of every search in a step, and forks their slots, on the device.

As in vLLM, a beam offers its 2 x width likeliest tokens. Those that end it finish a path, and the
best of the others go on.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.transfer import download, upload
from vllm_rocm.plan import SCRATCH_PAGE, BeamChoice, BeamStep, Extension
from vllm_rocm.worker.kv_cache import KVCache
from vllm_rocm.worker.scoring import likeliest, slices
from vllm_rocm.worker.slot_tables import SlotTables


class Beams:
    def __init__(self, tables: SlotTables, cache: KVCache, group: Group) -> None:
        self._tables, self._cache, self._group = tables, cache, group
        self._totals = tables.tokens.new_zeros(len(tables.tokens), dtype=torch.float64)  # by slot

    def advance(
        self, steps: list[BeamStep], row_of: Mapping[int, int], raw: Tensor, ruled: Tensor
    ) -> Callable[[], dict[int, BeamChoice]]:
        """`ruled`, the logits after bans, pick the tokens, and `raw` scores them."""
        alike, pending = defaultdict(list), []
        for step in steps:
            alike[len(step.tickets), step.width, step.ending_token_ids].append(step)
        for (count, _, _), same in alike.items():
            places = [[[row_of[t] for t in s.tickets] for s in same], [s.slots for s in same]]
            rows, slots = upload(np.array(places), raw.device)
            known = upload(np.array([step.totals for step in same], np.float64), raw.device)
            before = self._totals[slots].where(known.isnan(), known)
            integers, logprobs, totals = _choose(same[0], rows.flatten(), before, raw, ruled)
            integers = self._group.all_gather(integers.int())[..., : totals.shape[2]]  # rank 0's
            pending.append((same, download(integers), download(logprobs)))
            self._totals[slots] = totals[:, 0, :count]
            self._fork(same, slots, integers[:, 0, 0, :count].long(), integers[:, 0, 1, :count])
        return lambda: {
            step.tickets[0]: BeamChoice(*map(_extensions, *chosen))
            for same, integers, logprobs in pending
            for step, *chosen in zip(same, integers(), logprobs(), strict=True)
        }

    def _fork(self, steps: list[BeamStep], slots: Tensor, parents: Tensor, tokens: Tensor) -> None:
        """All are [searches, beams]."""
        tables, size = self._tables, self._tables.block_size
        sizes = [(step.length, (step.length - 1) // size, step.length % size) for step in steps]
        lengths, last, partial = upload(np.array(sizes), slots.device).split(1, dim=1)
        pairs = torch.stack([slots, slots.gather(1, parents)])
        if slots.shape[1] > 1:
            if any(step.length % size for step in steps):
                needless = (partial == 0) | (pairs[0] == pairs[1])
                copies = tables.pages[:, pairs, last].masked_fill_(needless, SCRATCH_PAGE)
                self._cache.copy(copies.transpose(0, 1).flatten(1))
            if tables.state_pages.numel():
                needless = (pairs[0] == pairs[1])[..., None]
                copies = tables.state_pages[pairs].masked_fill_(needless, SCRATCH_PAGE)
                self._cache.copy(copies.flatten(1))
            tables.fork(steps, *pairs)
        tables.tokens[slots, lengths] = tokens


def _choose(
    like: BeamStep, rows: Tensor, before: Tensor, raw: Tensor, ruled: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For [searches, continued and ended]: parents, tokens and ranks; log-probabilities; totals.

    Where there are fewer than the width, the last two are -inf.
    """
    width, ending, device, vocab_size = like.width, like.ending_token_ids, raw.device, raw.shape[1]
    offered = min(vocab_size, width + max(width, len(ending)))
    found = []
    for some in slices(len(rows), vocab_size):
        unruled = raw[rows[some]]
        values, tokens = likeliest(unruled if ruled is raw else ruled[rows[some]], offered)
        logprobs = unruled.log_softmax(dim=1, dtype=torch.float32).gather(1, tokens)
        found.append((tokens, logprobs.masked_fill_(values == -math.inf, -math.inf)))
    tokens, logprobs = (
        torch.cat(each).view(len(before), 1, -1) for each in zip(*found, strict=True)
    )
    before = before.repeat_interleave(offered, dim=1)[:, None]
    # A slot that no beam was found for has run on any token, and may hold NaN.
    totals = (logprobs + before).masked_fill_(before == -math.inf, -math.inf)
    ends = (tokens[..., None] == upload(np.array(ending, np.int64), device)).any(dim=-1)
    totals = totals.masked_fill(torch.cat([ends, ~ends], dim=1), -math.inf)
    best = totals.topk(min(width, totals.shape[2]))
    token, logprob = (each.expand_as(totals).gather(2, best.indices) for each in (tokens, logprobs))
    rank = best.indices % offered + 1 if ruled is raw else torch.zeros_like(token)
    integers = torch.stack([best.indices // offered, token, rank], dim=2)
    return integers, logprob.masked_fill_(best.values == -math.inf, -math.inf), best.values


def _extensions(integers: list[list[int]], logprobs: list[float]) -> list[Extension]:
    (parents, tokens, ranks), real = integers, len(logprobs) - logprobs.count(-math.inf)
    return list(map(Extension, parents[:real], tokens, logprobs, ranks))
