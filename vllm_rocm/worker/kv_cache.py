"""A model's KV cache on one rank."""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_rocm.cache_layout import CacheLayout
from vllm_rocm.distributed.group import Group
from vllm_rocm.plan import SCRATCH_BLOCK, BlockData
from vllm_rocm.worker.cache_blocks import CacheBlocks


class KVCache:
    def __init__(
        self,
        layout: CacheLayout,
        num_blocks: int,
        group: Group,
        device: torch.device,
        *,
        for_drafts: bool = False,
    ) -> None:
        stacks, self.num_blocks = {}, num_blocks
        for need, layers in layout.stacks.items():
            shape, dtype = need.shape(SCRATCH_BLOCK + 1 + num_blocks), getattr(torch, need.dtype)
            stacks[need] = torch.empty(layers, *shape, dtype=dtype, device=device)
            if for_drafts or need.for_drafts:  # KV from another server leaves gaps, so no NaN there
                stacks[need].view(torch.uint8).zero_()
        self.stacks = list(stacks.values())  # each is [layers, 2, blocks, ...]
        unbound = {need: iter(stack.unbind()) for need, stack in stacks.items()}
        self.layers = tuple(next(unbound[need]) for need in layout.needs)
        self._blocks = [CacheBlocks(stack, group) for stack in self.stacks]
        self._model_kv_heads = layout.needs[0].model_kv_heads

    def copy(self, blocks: Tensor) -> None:
        """`blocks` is [targets and sources, copies]. All are read first."""
        for stack in self._blocks:
            stack.copy(blocks)

    # Servers exchange the first stack. `CacheLayout` refuses a model for which that is not all.
    def read(self, blocks: list[int]) -> Callable[[], BlockData]:
        return self._blocks[0].read(blocks, self._model_kv_heads)

    def load(self, blocks: list[int], data: BlockData) -> None:
        self._blocks[0].load(blocks, data)
