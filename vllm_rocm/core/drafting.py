"""When a sequence drafts."""

from dataclasses import dataclass

from vllm_rocm.speculation import Speculation

_LONGEST_PAUSE = 16
_MOST_CREDIT = 32


def worth_of_a_draft(speculation: Speculation) -> int:
    """An accepted draft saves a step. That pays for about this many tries that fail."""
    return 8 if speculation.method == "ngram" else 2


@dataclass(slots=True)
class Backoff:
    """It drafts while that has paid. In debt, each failed try adds a step to the pause."""

    credit: int = 2  # in tries
    pause: int = 0

    def is_due(self) -> bool:
        """Call it once a step."""
        if self.pause:
            self.pause -= 1
            return False
        self.pause = min(max(0, -self.credit), _LONGEST_PAUSE)  # the verdict may come a step late
        return True

    def record(self, earned: int) -> None:
        if earned:
            self.credit, self.pause = min(max(self.credit, 0) + earned, _MOST_CREDIT), 0
        else:
            self.credit -= 1
