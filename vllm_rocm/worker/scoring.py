"""Log-probabilities, made a slice of rows at a time so that their memory is bounded."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.kernels.transfer import download, upload
from vllm_rocm.plan import Plan, Sampling, TokenScore
from vllm_rocm.worker.step_layout import Ints

PendingScores = Callable[[], list[TokenScore]]
_LOGITS_AT_ONCE = 2**24
_RUN = 128
_GREEDY = (1.0, 0.0, 0, 1.0)  # temperature, min-p, top-k and top-p that change nothing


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
    logits_of: Callable[[slice], Tensor],
    tokens: Tensor,
    alternatives: int,
    vocab_size: int,
    as_logits: bool = False,
) -> PendingScores:
    """Of one token for each row. `logits_of` makes the logits of some of the rows."""
    pending = []
    for rows in slices(len(tokens), vocab_size):
        logits, chosen = logits_of(rows), tokens[rows, None].long().clamp_(min=0)
        ranks = (logits > logits.gather(1, chosen)).sum(dim=1, keepdim=True, dtype=torch.int32) + 1
        top = likeliest(logits, alternatives)[1]
        logprobs = logits.float() if as_logits else logits.log_softmax(dim=1, dtype=torch.float32)
        logprobs = logprobs.gather(1, torch.cat([chosen, top], dim=1))
        pending.append((download(logprobs), download(torch.cat([ranks, top], dim=1))))

    return lambda: [
        TokenScore(floats[0], ints[0], ints[1:], floats[1:])
        for logprobs, integers in pending
        for floats, ints in zip(logprobs(), integers(), strict=True)
    ]


def as_sampled(logits: Tensor, tokens: Tensor, settings: list[Sampling]) -> Tensor:
    """After each row's temperature, min-p, top-k and top-p. A greedy row stays as it is."""
    listed = [
        (s.temperature, s.min_p, s.top_k, s.top_p) if s.temperature else _GREEDY for s in settings
    ]
    values = np.array(listed, np.float32)
    temperature, min_p, top_k, top_p = upload(values, logits.device)[:, :, None].unbind(dim=1)
    logits = logits / temperature
    if (values[:, 1:] == _GREEDY[1:]).all():
        return logits
    least = logits.amax(dim=1, keepdim=True) + min_p.log()
    if most := int(values[:, 2].max()):
        kth = logits.topk(most).values.gather(1, (top_k.long() - 1).clamp_(min=0))
        least = least.maximum(kth.masked_fill_(top_k == 0, -math.inf))
    if (values[:, 3] < 1).any():
        for rows in slices(len(logits), 4 * logits.shape[1]):  # a sort takes much memory
            falling = logits[rows].sort(descending=True).values
            mass = falling.masked_fill(falling < least[rows], -math.inf).softmax(dim=1)
            last = (mass.cumsum_(dim=1) < top_p[rows])[:, :-1].sum(dim=1, keepdim=True)
            edge = falling.gather(1, last).masked_fill_(top_p[rows] == 1, -math.inf)
            least[rows] = least[rows].maximum(edge)
    # The sampler rounds otherwise, and a token that it drew must never seem impossible.
    least = least.minimum(logits.gather(1, tokens[:, None].long().clamp(min=0)))
    return logits.masked_fill_(logits < least, -math.inf)


class SampleScorer:
    """For the sequences that want the scores of the tokens that they sample."""

    def __init__(self, mode: str = "raw_logprobs") -> None:
        self.is_processed, self.gives_logits = mode.startswith("processed"), mode.endswith("logits")
        self._settings: dict[int, Sampling] = {}  # by slot

    def update(self, plan: Plan) -> None:
        for slot in plan.releases:
            self._settings.pop(slot, None)
        for new in plan.admissions:
            self._settings.pop(new.slot, None)
            if new.sampling.logprobs is not None:
                self._settings[new.slot] = new.sampling

    @property
    def is_wanted(self) -> bool:
        return bool(self._settings)

    def scores(
        self, logits: Tensor, tokens: Tensor, slots: Ints, tickets: list[int | None]
    ) -> Callable[[], dict[int, TokenScore]]:
        """By row. One without a ticket does not sample."""
        alike: dict[int, list[int]] = defaultdict(list)
        for row, (slot, ticket) in enumerate(zip(slots.tolist(), tickets, strict=True)):
            if ticket is not None and slot in self._settings:
                alike[self._settings[slot].logprobs or 0].append(row)

        def start(alternatives: int, rows: list[int]) -> PendingScores:
            index = upload(np.array(rows), logits.device)
            drawn = tokens[index]

            def logits_of(at: slice) -> Tensor:
                if not self.is_processed:
                    return logits[index[at]]
                settings = [self._settings[slot] for slot in slots[rows[at]].tolist()]
                return as_sampled(logits[index[at]], drawn[at], settings)

            return score(logits_of, drawn, alternatives, logits.shape[1], self.gives_logits)

        pending = [(rows, start(alternatives, rows)) for alternatives, rows in alike.items()]
        return lambda: {
            row: each for rows, wait in pending for row, each in zip(rows, wait(), strict=True)
        }
