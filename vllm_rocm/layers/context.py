"""What a layer is built with, and how it tells the loader which weights it needs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.interface import Kernels, KernelUse


@dataclass(frozen=True)
class Weight:
    """`target` takes the part `index` of a checkpoint tensor of `shape`."""

    target: Tensor
    shape: tuple[int, ...]
    index: tuple[slice, ...] = (slice(None),)


class _HasWeight(Protocol):
    weight: Tensor


@dataclass
class LayerContext:
    kernels: Kernels
    use: KernelUse
    group: Group
    dtype: torch.dtype
    device: torch.device
    weights: dict[str, Weight] = field(default_factory=dict)  # by name in the checkpoint
    linears: list[_HasWeight] = field(default_factory=list)

    def pack_weights(self, pack: Callable[[Tensor], Tensor]) -> None:
        """After loading. One at a time, so that each frees its memory for the next."""
        self.weights.clear()
        for layer in self.linears:
            layer.weight = pack(layer.weight)

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def matrix(self, outputs: int, inputs: int) -> Tensor:
        """The weight of a GEMM."""
        self.use.weights.add((outputs, inputs))
        return self.empty(outputs, inputs)

    def replicated(self, name: str, *shape: int) -> Tensor:
        self.weights[name] = Weight(self.empty(*shape), shape)
        return self.weights[name].target

    def shard(self, what: str, count: int, unit: int = 1, *, replicate: bool = False) -> slice:
        """This rank's share of `count` things of `unit` rows each.

        With `replicate`, several ranks share a thing if there are fewer things than ranks.
        """
        rank, size = self.group.rank, self.group.size
        if count % size and not (replicate and size % count == 0):
            raise ValueError(f"{count} {what} cannot be split over {size} ranks")
        first = rank * count // size
        return slice(first * unit, (first + max(1, count // size)) * unit)
