"""The bookkeeping of a beam search: its finished paths, their ranking, and when it may end."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_rocm.plan import Extension, TokenScore


@dataclass(frozen=True, slots=True)
class BeamSettings:
    width: int
    length_penalty: float = 1.0


@dataclass(slots=True, eq=False, repr=False)
class BeamPath:
    """A beam's output as a chain back to its start, so that a fork copies nothing."""

    total: float = 0.0
    length: int = 0
    parent: "BeamPath | None" = None
    step: Extension | None = None
    alternatives: list[TokenScore] | None = None  # at this place, if the request asked for any


class BeamSearch:
    def __init__(self, settings: BeamSettings, max_tokens: int) -> None:
        self.width, self._penalty = settings.width, settings.length_penalty
        self._max_tokens = max_tokens
        self.finished: list[tuple[BeamPath, str]] = []  # the best first, with why they ended

    def record(self, ended: list[BeamPath], live: list[BeamPath]) -> bool:
        """Returns whether the search is over."""
        at_limit = bool(live) and live[0].length >= self._max_tokens
        if ended or at_limit:
            self.finished += [(path, "stop") for path in ended]
            self.finished += [(path, "length") for path in live if at_limit]
            self.finished.sort(key=lambda entry: self._cost(entry[0].total, entry[0].length))
            del self.finished[self.width :]
        if at_limit or not live:
            return True
        if len(self.finished) < self.width:
            return False
        # A total only falls, so this bounds whatever the live beams could still reach.
        best_length = self._max_tokens if self._penalty > 0 else live[0].length + 1
        worst = self.finished[-1][0]
        best_total = max(path.total for path in live)
        return self._cost(best_total, best_length) >= self._cost(worst.total, worst.length)

    def cut_short(self, live: list[BeamPath]) -> None:
        """End it as if its limit had been the length that these have reached."""
        self._max_tokens = live[0].length
        self.record([], live)

    def results(self) -> Iterator[tuple[list[int], list[TokenScore], str]]:
        """The tokens and scores of each finished path, and why it ended."""
        known: dict[BeamPath, TokenScore] = {}  # paths have most of their steps in common
        for path, reason in self.finished:
            tokens, scores = [], []
            while path.parent is not None and (step := path.step) is not None:
                if (score := known.get(path)) is None:
                    top = path.alternatives[0][2:] if path.alternatives else ([], [])
                    score = known[path] = TokenScore(step.logprob, step.rank, *top)
                tokens.append(step.token)
                scores.append(score)
                path = path.parent
            yield tokens[::-1], scores[::-1], reason

    def _cost(self, total: float, length: int) -> float:
        """Ranks like -total / length ** penalty, and cannot overflow."""
        return math.log(-total) - self._penalty * math.log(length) if total < 0 else -math.inf
