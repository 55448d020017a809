"""The arguments and the result of `locate_tokens`."""

from typing import NamedTuple

from torch import Tensor


class SlotViews(NamedTuple):
    """Columns of one int32 table, which has a row for each slot."""

    tokens: Tensor  # [slots, positions]
    pages: Tensor  # [tables, slots, blocks]
    shared: Tensor  # so many leading tokens have their KV already, and must not write it again
    rotary_lens: Tensor
    block_size: int


class StepRows(NamedTuple):
    slots: Tensor
    offsets: Tensor  # from the slot's first token that is not computed
    starts: Tensor  # [rows + 1], among the step's tokens
    num_tokens: int


class Located(NamedTuple):
    # For each row, its length before the step and after it.
    before: Tensor
    seq_lens: Tensor
    # For each token.
    slots: Tensor
    positions: Tensor
    token_ids: Tensor
    rotary_lens: Tensor
    places: Tensor  # [tables, tokens]: page * block size + offset
