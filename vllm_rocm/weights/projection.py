"""The matrices of a checkpoint, and how ranks share them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from vllm_rocm.kernels.encodings.coded import Order

ROW_UNIT = 16  # a GEMM with a multiple of so many rows keeps its results aligned


class SplitError(ValueError):
    """The model cannot be shared by this number of ranks."""


@dataclass(frozen=True)
class Projection:
    """A matrix of the checkpoint, and this rank's share of it. Past its end, a share is zeros."""

    name: str
    outputs: int
    inputs: int
    rows: slice | None = None  # None: all
    columns: slice | None = None
    row_order: Order | None = field(default=None, compare=False)  # before the share is taken
    sorts: bool = False  # its columns too are first put in order: that of its groups

    @property
    def index(self) -> tuple[slice, slice]:
        """The part of the share that the checkpoint has."""
        return _within(self.rows, self.outputs), _within(self.columns, self.inputs)

    @property
    def size(self) -> tuple[int, int]:
        rows, columns = self.rows or slice(0, self.outputs), self.columns or slice(0, self.inputs)
        return rows.stop - rows.start, columns.stop - columns.start

    @property
    def is_padded(self) -> bool:
        return self.size != tuple(each.stop - each.start for each in self.index)


def _within(share: slice | None, size: int) -> slice:
    return slice(*(share or slice(None)).indices(size)[:2])


def row_ranges(parts: Sequence[Projection]) -> list[slice]:
    """Where each lies, when one is under the other."""
    ends = accumulate((part.size[0] for part in parts), initial=0)
    return [slice(*pair) for pair in pairwise(ends)]


def cuts_of(parts: Sequence[Projection]) -> list[int]:
    """Rows at which a share begins, in the fused matrix or its own. The same on every rank."""
    shares = (part.size[0] for part in parts if part.size[0] != part.outputs)
    return [*shares, *(rows.start for rows in row_ranges(parts))]
