"""When a sequence drafts."""

from dataclasses import dataclass

_LONGEST_PAUSE = 16


@dataclass(slots=True)
class Backoff:
    """Each step in a row with no draft accepted doubles the steps before the next try."""

    misses: int = 0
    pause: int = 0

    def is_due(self) -> bool:
        """Call it once a step."""
        if self.pause:
            self.pause -= 1
            return False
        self.pause = min(2**self.misses // 4, _LONGEST_PAUSE)  # the verdict may come a step late
        return True

    def record(self, accepted: int) -> None:
        if accepted:
            self.misses = self.pause = 0
        else:
            self.misses = min(self.misses + 1, _LONGEST_PAUSE)
