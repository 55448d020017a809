"""Cuts the prefixes that decoding rows share into pieces, once for all layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_rocm.kernels.decode_split import Table

PIECE_FIELDS = 8
_STEP = 64  # pieces begin at multiples of this, and so most are whole tiles that need no mask
_MIN_PIECE_TOKENS = 256


class PrefixGroup(NamedTuple):
    rows: list[int]
    length: int  # less than any row's


@dataclass(frozen=True, slots=True)
class PrefixSplit:
    """The sizes depend only on the number of rows, so a graph can launch over them."""

    pieces: Table  # (slot, start, end, first member, members, index, 0, 0); 0 members pads
    members: Table  # (row, first result). A piece's result for a member is `index` after that.
    heads: Table  # by row: (length, first result, results), as `split_decodes` takes them
    most_results: int


def split_prefixes(
    groups: Sequence[PrefixGroup], slots: Table, target_parts: int, rows_per_read: int
) -> PrefixSplit:
    rows = len(slots)
    pieces = np.zeros((rows // 2 + target_parts, PIECE_FIELDS), np.int32)
    members, heads = np.zeros((rows, 2), np.int32), np.zeros((rows, 3), np.int32)
    reads = [
        (group.rows[at : at + rows_per_read], group.length)
        for group in groups
        for at in range(0, len(group.rows) - 1, rows_per_read)  # a row left over reads its own
    ]
    piece_tokens = max(_MIN_PIECE_TOKENS, -(-sum(length for _, length in reads) // target_parts))
    piece = member = result = 0
    for readers, length in reads:
        steps, count = -(-length // _STEP), max(1, (length + piece_tokens // 4) // piece_tokens)
        for index in range(count):
            start, end = (min(steps * edge // count * _STEP, length) for edge in (index, index + 1))
            pieces[piece, :6] = slots[readers[0]], start, end, member, len(readers), index
            piece += 1
        firsts = range(result, result + count * len(readers), count)
        members[member : member + len(readers)] = list(zip(readers, firsts, strict=True))
        heads[readers] = [(length, first, count) for first in firsts]
        member, result = member + len(readers), firsts.stop
    return PrefixSplit(pieces, members, heads, rows + target_parts * min(rows, rows_per_read))
