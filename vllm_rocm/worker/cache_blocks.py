"""Moves whole blocks of a KV cache: within it, to the host, and from the host."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.transfer import download_pieces, upload
from vllm_rocm.plan import BlockData

_PIECE_BYTES = 2**26  # of scratch memory


class CacheBlocks:
    def __init__(self, cache: Tensor, group: Group) -> None:
        """`cache` is [lanes, 2, pages, bytes]."""
        # As rows of one table: torch would launch a kernel for every 2 GiB of any other dimension.
        self._halves, self._blocks = cache.shape[0] * 2, cache.shape[2]
        self._table = cache.view(self._halves * self._blocks, -1)
        self._row_bytes, self._group = self._table.shape[1], group
        self._firsts = torch.arange(self._halves, device=cache.device) * self._blocks
        if self._row_bytes % 16 == 0:
            self._table = self._table.view(torch.complex128)  # the widest, for the fewest loads

    def copy(self, blocks: Tensor) -> None:
        """`blocks` is [targets and sources, copies]. All are read first."""
        rows = blocks[..., None] + self._firsts
        half_bytes = blocks.shape[1] * self._row_bytes
        for columns in self._table.chunk(-(-half_bytes // _PIECE_BYTES), dim=1):
            for targets, sources in rows.split(max(1, _PIECE_BYTES // half_bytes), dim=2):
                columns[targets] = columns[sources]

    def read(self, blocks: list[int], kv_heads: int) -> Callable[[], BlockData]:
        """`kv_heads` are the whole model's. Ranks beyond their number hold copies."""
        size, rows = self._group.size, self._rows(blocks)

        def pieces() -> Iterator[Tensor]:
            for some in rows.split(self._blocks_at_once(size)):
                every = self._group.all_gather(self._table[some].view(torch.uint8))
                yield every.unflatten(2, (size, -1))[:, :, :: max(1, size // kv_heads)].flatten(1)

        return download_pieces(pieces(), len(blocks))

    def load(self, blocks: list[int], data: BlockData) -> None:
        shares = data.reshape(len(blocks), self._halves, -1, self._row_bytes)
        share = shares[:, :, self._group.rank * shares.shape[2] // self._group.size]
        rows, at_once = self._rows(blocks), self._blocks_at_once(1)
        for at in range(0, len(blocks), at_once):
            piece = upload(share[at : at + at_once], self._table.device).contiguous()
            self._table[rows[at : at + at_once]] = piece.view(self._table.dtype)

    def _blocks_at_once(self, ranks: int) -> int:
        return max(1, _PIECE_BYTES // (self._halves * self._row_bytes * ranks))

    def _rows(self, blocks: list[int]) -> Tensor:
        return upload(np.array(blocks)[:, None], self._table.device) + self._firsts
