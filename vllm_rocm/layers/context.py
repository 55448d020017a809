"""What a layer is built with, and how it tells the loader which weights it needs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.fp8 import Matrix, address_of
from vllm_rocm.kernels.interface import Kernels, KernelUse
from vllm_rocm.kernels.padding import empty_weight


class SplitError(ValueError):
    """The model cannot be shared by this number of ranks."""


@dataclass(frozen=True)
class Weight:
    """`target` takes the part `index` of a checkpoint tensor of `shape`."""

    target: Matrix
    shape: tuple[int, ...]
    index: tuple[slice, ...] = (slice(None),)


@dataclass
class LayerContext:
    kernels: Kernels
    use: KernelUse
    group: Group
    device: torch.device
    is_fp8: Callable[[str], bool] = lambda _: False  # by the name of a projection
    cache_scales: Callable[[str], tuple[float, float]] = lambda _: (1.0, 1.0)  # of an attention
    pack: Callable[[Tensor], Tensor] | None = None  # into the layout that the GEMMs like best
    folded: set[tuple[int, int] | None] = field(
        default_factory=set
    )  # shapes that `folded_linear` takes
    weights: dict[str, Weight] = field(default_factory=dict)  # by name in the checkpoint
    foreign: set[str] = field(default_factory=set)  # weights that another rank may load
    names: dict[int, str] = field(default_factory=dict)  # of the loaded weights, by address
    weight_bytes: int = 0
    after_loading: list[Callable[[], None]] = field(default_factory=list)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.use.shape.dtype)
        return dtype

    def finish(self) -> None:
        """Weights change their form one at a time, so that each frees its memory for the next."""
        self.names |= {
            address_of(w.target): n.removesuffix(".weight") for n, w in self.weights.items()
        }
        self.weights.clear()
        while self.after_loading:
            self.after_loading.pop()()

    def empty(self, *shape: int, dtype: torch.dtype | None = None, padded: bool = False) -> Tensor:
        weight = empty_weight(shape, dtype or self.dtype, self.device, padded=padded)
        self.weight_bytes += weight.untyped_storage().nbytes()
        return weight

    def replicated(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        target = self.empty(*shape, dtype=dtype)
        self.weights[name] = Weight(target, shape)
        return target

    def shard(self, what: str, count: int, unit: int = 1, *, replicate: bool = False) -> slice:
        """This rank's share of `count` things of `unit` rows each.

        With `replicate`, several ranks share a thing if there are fewer things than ranks.
        """
        rank, size = self.group.rank, self.group.size
        if count % size and not (replicate and size % count == 0):
            raise SplitError(f"{count} {what} cannot be split over {size} ranks")
        first = rank * count // size
        return slice(first * unit, (first + max(1, count // size)) * unit)
