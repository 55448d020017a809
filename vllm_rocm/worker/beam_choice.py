"""Chooses the next beams of every search in a step, on the device.

As in vLLM, a beam offers its 2 x width likeliest tokens. Those that end it finish a path, and the
best of the others go on.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.plan import BeamChoice, BeamStep, Extension
from vllm_rocm.worker.scoring import likeliest, slices
from vllm_rocm.worker.transfer import download, upload


def choose_beams(
    steps: list[BeamStep], row_of: Mapping[int, int], raw: Tensor, ruled: Tensor
) -> Callable[[], dict[int, BeamChoice]]:
    """`ruled`, the logits after bans, pick the tokens, and `raw` scores them."""
    alike = defaultdict(list)
    for step in steps:
        alike[len(step.tickets), step.width, step.ending_token_ids].append(step)
    found = ((same, _choose(same, row_of, raw, ruled)) for same in alike.values())
    pending = [(same, download(first), download(second)) for same, (first, second) in found]
    return lambda: {
        step.tickets[0]: BeamChoice(*map(_extensions, *chosen))
        for same, integers, logprobs in pending
        for step, *chosen in zip(same, integers(), logprobs(), strict=True)
    }


def _choose(
    steps: list[BeamStep], row_of: Mapping[int, int], raw: Tensor, ruled: Tensor
) -> tuple[Tensor, Tensor]:
    """For [searches, continued and ended]: parents, tokens and ranks, then log-probabilities.

    Where there are fewer than the width, a log-probability is -inf.
    """
    (_, _, width, ending), device, vocab_size = steps[0], raw.device, raw.shape[1]
    rows = upload(np.array([row_of[ticket] for step in steps for ticket in step.tickets]), device)
    before = upload(np.array([step.totals for step in steps], np.float64), device)
    offered = min(vocab_size, width + max(width, len(ending)))
    found = []
    for some in slices(len(rows), vocab_size):
        own = raw[rows[some]]
        values, tokens = likeliest(own if ruled is raw else ruled[rows[some]], offered)
        logprobs = own.log_softmax(dim=1, dtype=torch.float32).gather(1, tokens)
        found.append((tokens, logprobs.masked_fill_(values == -math.inf, -math.inf)))
    tokens, logprobs = (
        torch.cat(each).view(len(steps), 1, -1) for each in zip(*found, strict=True)
    )
    totals = logprobs + before.repeat_interleave(offered, dim=1)[:, None]
    ends = (tokens[..., None] == upload(np.array(ending, np.int64), device)).any(dim=-1)
    totals = totals.masked_fill(torch.cat([ends, ~ends], dim=1), -math.inf)
    best = totals.topk(min(width, totals.shape[2]))
    token, logprob = (each.expand_as(totals).gather(2, best.indices) for each in (tokens, logprobs))
    rank = best.indices % offered + 1 if ruled is raw else torch.zeros_like(token)
    integers = torch.stack([best.indices // offered, token, rank], dim=2)
    return integers, logprob.masked_fill_(best.values == -math.inf, -math.inf)


def _extensions(integers: list[list[int]], logprobs: list[float]) -> list[Extension]:
    (parents, tokens, ranks), real = integers, len(logprobs) - logprobs.count(-math.inf)
    return list(map(Extension, parents[:real], tokens, logprobs, ranks))
