"""Cuts the contexts of a decode step into parts of about equal size, once for all layers.

The host only chooses how many parts each row gets. Kernels cut the true length, which only the
device knows, so every split gives the right result and a good one gives it sooner.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec

MAX_PARTS_PER_ROW = 256
PART_FIELDS = 8
_MIN_PART_TOKENS = 32
_WORKGROUPS_PER_UNIT = 2

Table = NDArray[np.int32]


def parts_to_fill(device: DeviceSpec, num_kv_heads: int) -> int:
    """How many parts keep the device busy, at one workgroup for each part and KV head."""
    return max(1, device.compute_units * _WORKGROUPS_PER_UNIT // num_kv_heads)


def table_sizes(rows: int, target_parts: int) -> tuple[int, int]:
    """The lengths of the two tables. They ignore the contexts, so a graph can launch over them."""
    return min(rows + target_parts, rows * MAX_PARTS_PER_ROW), min(rows, target_parts)


def split_decodes(
    max_lens: Table, slots: Table, target_parts: int, heads: Table | None = None, room: int = 0
) -> tuple[Table, Table]:
    """Returns parts (row, slot, index, count, *head, 0) and merges (row, first part, count, 0).

    A row of one part writes its output itself; the others each have a merge. A count of 0 pads.
    A row's head is a shared prefix, which is not its to read: (length, first result, results).
    The tables are at least as long as for `room` rows.
    """
    rows, sizes = len(max_lens), table_sizes(max(len(max_lens), room), target_parts)
    parts, merges = np.zeros((sizes[0], PART_FIELDS), np.int32), np.zeros((sizes[1], 4), np.int32)
    if heads is not None:
        max_lens = max_lens - heads[:, 0]
    part_tokens = max(_MIN_PART_TOKENS, -(-int(max_lens.sum()) // target_parts))
    # Rounding down keeps equal rows within the target: a few parts too many would run alone.
    counts = (max_lens + part_tokens // 4) // part_tokens
    counts = np.minimum(np.maximum(counts, 1), MAX_PARTS_PER_ROW)  # np.clip takes longer
    by_row = np.zeros((rows, PART_FIELDS), np.int32)
    firsts = counts.cumsum() - counts
    by_row[:, 0], by_row[:, 1], by_row[:, 2], by_row[:, 3] = np.arange(rows), slots, -firsts, counts
    if heads is not None:
        by_row[:, 4:7] = heads
    used = by_row.repeat(counts, axis=0)
    used[:, 2] += np.arange(len(used), dtype=np.int32)
    parts[: len(used)] = used
    if len(used) > rows:
        (split,) = (counts > 1).nonzero()
        filled = merges[: len(split)]
        filled[:, 0], filled[:, 1], filled[:, 2] = split, firsts[split], counts[split]
    return parts, merges


def split_evenly(rows: Tensor, max_len: int, target_parts: int) -> tuple[Tensor, Tensor]:
    """The same tables, made on the device, for rows from 0 on that are their own slots."""
    count = max(1, min(target_parts // len(rows), max_len // _MIN_PART_TOKENS, MAX_PARTS_PER_ROW))
    parts = rows.new_zeros(len(rows), count, PART_FIELDS)
    parts[..., :2], parts[..., 2] = rows[:, None, None], torch.arange(count, device=rows.device)
    parts[..., 3].fill_(count)
    merges = rows.new_zeros(len(rows) if count > 1 else 1, 4)
    if count > 1:
        merges[:, 0], merges[:, 1] = rows, rows * count
        merges[:, 2].fill_(count)
    return parts.flatten(0, 1), merges
