"""The unit for which a kernel is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

NATIVE, STREAM, MATRIX = "native", "native_stream", "native_matrix"
TRITON, ONEDNN, SCALED_MM, TORCH = "triton", "onednn", "scaled_mm", "torch"

Size = tuple[int, tuple[int, ...] | None]  # rows, and the weight's shape


@dataclass(frozen=True)
class Site:
    """An operation, at the sizes for which one kernel is chosen."""

    operation: str
    rivals: tuple[str, ...] = ()  # the default first. If none is left, the reference runs.
    rows: tuple[int, int] = (1, 0)  # fewest and most tokens; 0: no limit
    weight: tuple[int, int] | None = None

    @property
    def default(self) -> str:
        return self.rivals[0] if self.rivals else TORCH

    @property
    def typical_rows(self) -> int:
        return self.rows[1] or max(4096, 2 * self.rows[0])

    def covers(self, operation: str, rows: int, weight: tuple[int, ...] | None = None) -> bool:
        within = self.rows[0] <= rows <= (self.rows[1] or rows)
        return operation == self.operation and within and self.weight in (None, weight)

    def __str__(self) -> str:
        weight = f" {self.weight[0]}x{self.weight[1]}" if self.weight else ""
        rows = "" if self.rows == (1, 0) else f" rows {self.rows[0]}-{self.rows[1] or ''}"
        return self.operation + weight + rows


def size_of(operation: str, arguments: Sequence[Any]) -> Size:
    """What decides which site covers a call."""
    if operation == "decode_attention":
        return arguments[2].num_decodes, None
    return arguments[0].shape[0], arguments[1].shape if operation.endswith("linear") else None


def serving(sites: Sequence[Site], operation: str, size: Size) -> Site:
    """Where two cover a call, the later one serves it."""
    return next(site for site in reversed(sites) if site.covers(operation, *size))
