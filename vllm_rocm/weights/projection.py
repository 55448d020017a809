"""The matrices of a checkpoint, and how ranks share them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise


class SplitError(ValueError):
    """The model cannot be shared by this number of ranks."""


@dataclass(frozen=True)
class Projection:
    """A matrix of the checkpoint, and this rank's share of it."""

    name: str
    outputs: int
    inputs: int
    rows: slice | None = None  # None: all
    columns: slice | None = None

    @property
    def index(self) -> tuple[slice, slice]:
        return self.rows or slice(0, self.outputs), self.columns or slice(0, self.inputs)

    @property
    def size(self) -> tuple[int, int]:
        rows, columns = self.index
        return rows.stop - rows.start, columns.stop - columns.start


def row_ranges(parts: Sequence[Projection]) -> list[slice]:
    """Where each lies, when one is under the other."""
    ends = accumulate((part.size[0] for part in parts), initial=0)
    return [slice(*pair) for pair in pairwise(ends)]


def cuts_of(parts: Sequence[Projection]) -> list[int]:
    """Rows at which a share begins, in the fused matrix or its own. The same on every rank."""
    shares = (part.size[0] for part in parts if part.size[0] != part.outputs)
    return [*shares, *(rows.start for rows in row_ranges(parts))]
