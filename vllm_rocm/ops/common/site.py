"""The unit for which a kernel is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass

# The names of kernels. A launch shape may follow, after a slash.
NATIVE, STREAM, MATRIX = "native", "native_stream", "native_matrix"
TRITON, ONEDNN, SCALED_MM, TORCH = "triton", "onednn", "scaled_mm", "torch"
FUSED, OTHER_BLAS, WIDENED, APART = "fused", "other_blas", "native_widened", "apart"

RowRange = tuple[int, int]  # fewest and most tokens; 0: no limit
ALL_ROWS = (1, 0)


@dataclass(frozen=True)
class Site:
    """An operation, at the sizes for which one kernel is chosen. Tuning files store its `str`."""

    operation: str
    rivals: tuple[str, ...] = ()  # the default first. If none is left, the reference runs.
    rows: RowRange = ALL_ROWS
    weight: tuple[int, int] | None = None
    variant: str = ""  # only if the model's layers differ in it
    # A tuning file that lacks this site switches it off if it pins this weight's other GEMMs.
    # With no weight, the site takes the pin of that for all rows.
    yields_to_pins: bool = False

    @property
    def default(self) -> str:
        return self.rivals[0] if self.rivals else TORCH

    @property
    def typical_rows(self) -> int:
        return self.rows[1] or max(4096, 2 * self.rows[0])

    def __str__(self) -> str:
        weight = "{}x{}".format(*self.weight) if self.weight else ""
        rows = "" if self.rows == ALL_ROWS else f"rows {self.rows[0]}-{self.rows[1] or ''}"
        return " ".join(filter(None, (self.operation, self.variant, weight, rows)))


def ranges_ending_at(ends: Sequence[int]) -> list[RowRange]:
    """And one more, which has no limit."""
    ends = sorted(set(ends))
    return [(before + 1, end) for before, end in zip([0, *ends], [*ends, 0], strict=True)]


def covers(row_range: RowRange, rows: int) -> bool:
    return row_range[0] <= rows <= (row_range[1] or rows)


def site_for(rows: int, sites: Sequence[Site]) -> Site:
    """Among those of one operation. Where two cover a call, the later one serves it."""
    return next(s for s in reversed(sites) if covers(s.rows, rows))
