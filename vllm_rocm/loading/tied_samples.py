"""Notices a trainer that has untied the head from the embedding, which are one table here."""

from collections.abc import Collection

import torch
from torch import Tensor

_ROWS = 64  # training moves every row, so a few tell
_LEAST_FLOAT16 = 2**-24


class TiedSamples:
    """Rows of the name that came first in an update, to compare with those of the other."""

    def __init__(self, tied_names: Collection[str]) -> None:
        self._tied_names = tied_names
        self._names_in_update: set[str] = set()
        self._first: Tensor | None = None

    def check(self, name: str, tensor: Tensor) -> None:
        """Takes every new weight, since a name that comes again begins the next update."""
        if name in self._names_in_update:
            self.clear()
        self._names_in_update.add(name)
        if name not in self._tied_names:
            return
        rows = torch.atleast_2d(tensor)
        sample = rows[:: len(rows) // _ROWS + 1].to("cpu", copy=True)
        if self._first is None:
            self._first = sample
        elif not _are_same(self._first, sample):
            self.clear()
            raise ValueError("The head is tied to the embedding here, but the new ones differ")

    def clear(self) -> None:
        """At the end of an update."""
        self._names_in_update.clear()
        self._first = None


def _are_same(first: Tensor, second: Tensor) -> bool:
    """In bfloat16. Copies of one table in two types may round to neighbouring numbers."""
    ours, theirs = (each.bfloat16().nan_to_num() for each in (first, second))
    if first.dtype == second.dtype:
        return torch.equal(ours, theirs)
    rounding = torch.finfo(torch.bfloat16).eps
    return torch.allclose(ours.float(), theirs.float(), rtol=rounding, atol=_LEAST_FLOAT16)
