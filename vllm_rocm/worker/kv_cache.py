"""The KV cache on one rank, of the model and of its drafts."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm.cache_layout import CacheLayout
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.states import as_cells
from vllm_rocm.plan import SCRATCH_PAGE, BlockData
from vllm_rocm.worker.cache_blocks import CacheBlocks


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
        for (need, window, for_drafts), place in zip(layout.layers, layout.places, strict=True):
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
        self._copiers = [CacheBlocks(stack, group) for stack in self.stacks]
        self._layout, self._group = layout, group

    def copy(self, pages: Tensor) -> None:
        """`pages` is [targets and sources, copies]. All are read first."""
        for stack in self._copiers:
            stack.copy(pages)

    def read(self, blocks: list[int]) -> Callable[[], BlockData]:
        return self._exchanged.read(blocks, self._layout.layers[0].need.model_kv_heads)

    def load(self, blocks: list[int], data: BlockData) -> None:
        self._exchanged.load(blocks, data)

    @cached_property
    def _exchanged(self) -> CacheBlocks:
        """Servers exchange the model's own layers, which are then the first lanes of one width."""
        own = [layer.need for layer in self._layout.layers if not layer.for_drafts]
        (stack,) = (each for each in self.stacks if 2 * each.shape[3] == own[0].block_bytes)
        return CacheBlocks(stack[: len(own)], self._group)
