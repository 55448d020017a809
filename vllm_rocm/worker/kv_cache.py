"""The KV cache on one rank, of the model and of its drafts."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.cache_layout import CacheLayout, CacheNeed
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.states import as_cells
from vllm_rocm.kernels.transfer import download_pieces, upload
from vllm_rocm.plan import SCRATCH_PAGE, BlockData
from vllm_rocm.worker.cache_blocks import PIECE_BYTES, CacheBlocks


class LayerView(NamedTuple):
    kv: Tensor  # as kernels take it, with a block for each page
    table: int
    window: int


class StatePool(NamedTuple):
    cells: Tensor  # as `StateBatch` has them
    firsts: Tensor  # the cells of page 0


class KVCache:
    def __init__(
        self, layout: CacheLayout, num_pages: int, group: Group, device: torch.device
    ) -> None:
        self.num_pages, pages = num_pages, SCRATCH_PAGE + 1 + num_pages
        # Lanes of one width are one tensor of bytes: [lanes, keys and values, pages, bytes].
        self.stacks = [
            torch.empty(count, 2, pages, width // 2, dtype=torch.uint8, device=device)
            for width, count in Counter(layout.lanes).items()
        ]
        lanes = [lane for stack in self.stacks for lane in stack]
        self.layers: list[LayerView] = []
        for (need, window, for_drafts, _), place in zip(layout.layers, layout.places, strict=True):
            part = lanes[place.lane].narrow(2, place.offset // 2, need.block_bytes // 2)
            if for_drafts:  # KV from another server leaves gaps, so no NaN there
                part.zero_()
            kv = part.view(getattr(torch, need.dtype)).unflatten(2, need.shape(pages)[2:])
            self.layers.append(LayerView(kv, place.table, window))
        self.states: StatePool | None = None
        if layout.state.rows:
            halves = self.stacks[0].flatten(0, 1)
            firsts = torch.arange(len(halves), dtype=torch.int32, device=device) * pages
            self.states = StatePool(as_cells(halves.flatten(0, 1), layout.state), firsts)
        self._copiers = [CacheBlocks(stack, range(len(stack)), group) for stack in self.stacks]
        self._layout, self._group, self._device = layout, group, device

    def copy(self, pages: Tensor) -> None:
        """`pages` is [targets and sources, copies]. All are read first."""
        for stack in self._copiers:
            stack.copy(pages)

    def read(self, blocks: list[int]) -> Callable[[], BlockData]:
        at_once = max(1, PIECE_BYTES // (self._layout.page_bytes * self._group.size))
        pieces = (
            torch.cat([part.read(some, need.model_kv_heads) for need, part in self._exchanged], 1)
            for some in upload(np.array(blocks), self._device).split(at_once)
        )
        return download_pieces(pieces, len(blocks))

    def load(self, blocks: list[int], data: BlockData) -> None:
        """The scheduler keeps `data` small."""
        pages = upload(np.array(blocks), self._device)
        for need, part in self._exchanged:
            data = part.load(pages, data, need.model_kv_heads)

    @cached_property
    def _exchanged(self) -> list[tuple[CacheNeed, CacheBlocks]]:
        """The model's own layers by shape, since their lanes' order depends on the split."""
        layout, lanes = self._layout, dict[CacheNeed, list[int]]()
        for (need, _, for_drafts, _), place in zip(layout.layers, layout.places, strict=True):
            if not for_drafts:  # no window slides, so each has a lane to itself
                lanes.setdefault(need, []).append(place.lane - layout.lanes.index(need.block_bytes))
        stacks = {2 * stack.shape[3]: stack for stack in self.stacks}
        return [(n, CacheBlocks(stacks[n.block_bytes], lanes[n], self._group)) for n in lanes]
