"""The ranks that share a model, as one of them sees them."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

Value = TypeVar("Value")


@dataclass
class Group:
    """By itself it only connects one rank. Every rank makes the same calls, in the same order."""

    rank: int = 0
    size: int = 1

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's x. It may overwrite x."""
        assert self.size == 1
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's x, joined along the last dimension."""
        assert self.size == 1
        return x

    def exchange(self, value: Value) -> list[Value]:
        """Every rank's value. It is slow and has no time limit of its own, so it suits start-up."""
        assert self.size == 1
        return [value]

    def first_of(self, trouble: str | None) -> str | None:
        """The same answer on every rank, so that they go on together or fall back together."""
        return next(filter(None, self.exchange(trouble)), None)
