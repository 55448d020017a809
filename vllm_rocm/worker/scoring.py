"""Log-probabilities, made a slice of rows at a time so that their memory is bounded."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.kernels.transfer import download, upload
from vllm_rocm.plan import Plan, TokenScore
from vllm_rocm.worker.step_layout import Ints

PendingScores = Callable[[], list[TokenScore]]
_LOGITS_AT_ONCE = 2**24
_RUN = 128


def slices(rows: int, vocab_size: int) -> Iterator[slice]:
    step = max(1, _LOGITS_AT_ONCE // vocab_size)
    return (slice(first, first + step) for first in range(0, rows, step))


def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, with less work: they lie in the `count` runs of tokens that have the largest tops."""
    size = math.gcd(logits.shape[1], _RUN)
    if not 0 < 8 * count * size <= logits.shape[1]:
        return logits.topk(count)
    runs = logits.unflatten(1, (-1, size))
    best = runs.amax(dim=2).topk(count, sorted=False).indices
    values, places = runs.take_along_dim(best[:, :, None], dim=1).flatten(1).topk(count)
    return values, (places % size).add_(best.gather(1, places // size), alpha=size)


def score(
    logits_of: Callable[[slice], Tensor], tokens: Tensor, alternatives: int, vocab_size: int
) -> PendingScores:
    """Of one token for each row. `logits_of` makes the logits of some of the rows."""
    pending = []
    for rows in slices(len(tokens), vocab_size):
        logits, chosen = logits_of(rows), tokens[rows, None].long().clamp_(min=0)
        ranks = (logits > logits.gather(1, chosen)).sum(dim=1, keepdim=True, dtype=torch.int32) + 1
        top = likeliest(logits, alternatives)[1]
        logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
        logprobs = logprobs.gather(1, torch.cat([chosen, top], dim=1))
        pending.append((download(logprobs), download(torch.cat([ranks, top], dim=1))))

    return lambda: [
        TokenScore(floats[0], ints[0], ints[1:], floats[1:])
        for logprobs, integers in pending
        for floats, ints in zip(logprobs(), integers(), strict=True)
    ]


class SampleScorer:
    """For the sequences that want the scores of the tokens that they sample."""

    def __init__(self) -> None:
        self._alternatives: dict[int, int] = {}  # by slot

    def update(self, plan: Plan) -> None:
        for slot in plan.releases:
            self._alternatives.pop(slot, None)
        for new in plan.admissions:
            self._alternatives.pop(new.slot, None)
            if new.sampling.logprobs is not None:
                self._alternatives[new.slot] = new.sampling.logprobs

    @property
    def is_wanted(self) -> bool:
        return bool(self._alternatives)

    def scores(
        self, logits: Tensor, tokens: Tensor, slots: Ints, tickets: list[int | None]
    ) -> Callable[[], dict[int, TokenScore]]:
        """By row. One without a ticket does not sample."""
        alike: dict[int, list[int]] = defaultdict(list)
        for row, (slot, ticket) in enumerate(zip(slots.tolist(), tickets, strict=True)):
            if ticket is not None and slot in self._alternatives:
                alike[self._alternatives[slot]].append(row)

        def start(alternatives: int, rows: list[int]) -> PendingScores:
            index = upload(np.array(rows), logits.device)
            return score(lambda at: logits[index[at]], tokens[index], alternatives, logits.shape[1])

        pending = [(rows, start(alternatives, rows)) for alternatives, rows in alike.items()]
        return lambda: {
            row: each for rows, wait in pending for row, each in zip(rows, wait(), strict=True)
        }
