"""Moves whole blocks of a KV cache: within it, to the host, and from the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.transfer import upload
from vllm_rocm.plan import BlockData

PIECE_BYTES = 2**26  # of scratch memory


class CacheBlocks:
    def __init__(self, cache: Tensor, lanes: Sequence[int], group: Group) -> None:
        """Of those lanes of `cache`, which is [lanes, 2, pages, bytes]."""
        # As rows of one table: torch would launch a kernel for every 2 GiB of any other dimension.
        self._table = cache.flatten(0, 2)
        self._row_bytes, self._group = self._table.shape[1], group
        halves = np.array([2 * lane + half for lane in lanes for half in range(2)])
        self._firsts = upload(halves * cache.shape[2], cache.device)
        if self._row_bytes % 16 == 0:
            self._table = self._table.view(torch.complex128)  # the widest, for the fewest loads

    def copy(self, blocks: Tensor) -> None:
        """`blocks` is [targets and sources, copies]. All are read first."""
        rows = blocks[..., None] + self._firsts
        half_bytes = blocks.shape[1] * self._row_bytes
        for columns in self._table.chunk(-(-half_bytes // PIECE_BYTES), dim=1):
            for targets, sources in rows.split(max(1, PIECE_BYTES // half_bytes), dim=2):
                columns[targets] = columns[sources]

    def read(self, blocks: Tensor, kv_heads: int) -> Tensor:
        """A row for each block, with the whole model's `kv_heads`. Further ranks hold copies."""
        size, rows = self._group.size, self._table[blocks[:, None] + self._firsts].view(torch.uint8)
        if kv_heads > 1:
            every = self._group.all_gather(rows).unflatten(2, (size, -1))
            rows = every[:, :, :: max(1, size // kv_heads)]
        return rows.flatten(1)

    def load(self, blocks: Tensor, data: BlockData, kv_heads: int) -> BlockData:
        """From the first columns of `data`, as `read` gave them. Returns the other columns."""
        shape = len(self._firsts), min(kv_heads, self._group.size), self._row_bytes
        own, others = np.hsplit(data, [np.prod(shape)])
        share = own.reshape(-1, *shape)[:, :, self._group.rank * shape[1] // self._group.size]
        rows = upload(share, self._table.device).contiguous()
        self._table[blocks[:, None] + self._firsts] = rows.view(self._table.dtype)
        return others
