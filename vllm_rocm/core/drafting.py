"""When a sequence drafts."""

from dataclasses import dataclass

from vllm_rocm.speculation import Speculation

_MAX_PAUSE = 16
_MAX_CREDIT = 32


def worth_of_a_draft(speculation: Speculation) -> int:
    """An accepted draft saves a step. That pays for about this many tries that fail."""
    return 8 if speculation.method == "ngram" else 2


@dataclass(slots=True)
class Backoff:
    """A sequence drafts at every step while it has credit, which accepted drafts earn.

    Each try that fails costs one. In debt, it pauses between tries, a step for each that it owes.
    """

    credit: int = 2  # in tries
    pause: int = 0  # in steps

    def is_due(self) -> bool:
        """Call it once a step."""
        if self.pause:
            self.pause -= 1
            return False
        self.pause = min(max(0, -self.credit), _MAX_PAUSE)  # the verdict may come a step late
        return True

    def record(self, earned: int) -> None:
        if earned:
            self.credit, self.pause = min(max(self.credit, 0) + earned, _MAX_CREDIT), 0
        else:
            self.credit -= 1
