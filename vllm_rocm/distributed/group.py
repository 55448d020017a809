"""The collectives that layers need."""

from typing import Protocol

from torch import Tensor


class Group(Protocol):
    rank: int
    size: int

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's x. It may overwrite x."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's x, joined along the last dimension."""


class SingleRank:
    rank = 0
    size = 1

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x
