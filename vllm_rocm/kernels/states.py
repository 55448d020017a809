"""The states of recurrent layers, as kernels find them, and what the gated delta rule keeps there.

A state is rows of float32. They fill a cell, then the next lane's cell in the same page, and then
the state's next page. At position 0 a state may hold anything, and kernels take it for zeros.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm.cache_layout import StateNeed


class Piece(NamedTuple):
    """Tokens of a step, after which their row's state is written to a row of `pages`."""

    first: int
    end: int
    target: int


@dataclass(slots=True)
class StateBatch:
    """One step's rows. Those that compute a single token come first."""

    cells: Tensor  # [halves of lanes, pages, rows, width]
    pages: Tensor  # int32 [rows and then snapshots, pages of a state]
    positions: Tensor  # int32 [rows], of the first new token
    offsets: Tensor  # int32 [decodes]: 0, or the number of a draft that follows the row before it
    prompt_tokens: Sequence[int] = ()  # on the host, for each row after the decodes
    snapshots: Sequence[tuple[int, int]] = ()  # one of those rows, and the token before which
    memo: dict[Any, Any] = field(default_factory=dict)  # what a kernel keeps from layer to layer

    def prompts(self) -> Iterator[list[Piece]]:
        """For each row after the decodes. The target of its last piece is the row itself."""
        first, stops = len(self.offsets), dict[int, list[tuple[int, int]]]()
        for target, (row, end) in enumerate(self.snapshots, len(self.positions)):
            stops.setdefault(row, []).append((end, target))
        for row, count in enumerate(self.prompt_tokens, len(self.offsets)):
            pieces = []
            for end, target in (*stops.get(row, ()), (first + count, row)):
                pieces.append(Piece(first, end, target))
                first = end
            yield pieces

    def index(self, row: int, first: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Into `cells`, of so many rows of a state."""
        halves, _, cell_rows, _ = self.cells.shape
        at = torch.arange(first, first + count, device=self.cells.device)
        return at // cell_rows % halves, self.pages[row, at // cell_rows // halves], at % cell_rows


@dataclass(frozen=True)
class DeltaShape:
    """Of one layer on one rank. Its rows in a state are, in this order:

    - A matrix [key size, value size] for each value head.
    - For each query, key and value head, a ring of the convolution's inputs, by position. It is so
      long that a step overwrites none that it reads, and so rejected drafts need no undoing there.
    - For each value head and each row of a drafting step, a note of what that row would do to the
      matrix: its decay, its key and its correction.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    drafts: int = 0

    @property
    def sizes(self) -> list[int]:
        """Of a token's queries, keys, values and gates."""
        return [self.key_heads * self.key_size] * 2 + [self.value_heads * self.value_size] * 2

    @property
    def ring(self) -> int:
        return self.taps + self.drafts

    @property
    def rows(self) -> list[int]:
        notes = 3 * (self.drafts + 1) * self.value_heads if self.drafts else 0
        rings = (2 * self.key_heads + self.value_heads) * self.ring
        return [self.value_heads * self.key_size, rings, notes]

    @property
    def need(self) -> StateNeed:
        return StateNeed(sum(self.rows), max(self.key_size, self.value_size))


@dataclass(frozen=True, slots=True)
class DeltaParams:
    shape: DeltaShape
    first_row: int  # of the layer, in a state
    filters: Tensor  # float32 [queries, keys and values, taps]
    log_rates: Tensor  # float32 [value heads], like the next
    time_biases: Tensor
    norm_weight: Tensor  # [value size]
    eps: float
