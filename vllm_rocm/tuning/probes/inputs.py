"""What all probes share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.cases import TOLERANCE
from vllm_rocm.kernels.decode_split import parts_to_fill
from vllm_rocm.kernels.fp8 import Matrix
from vllm_rocm.kernels.interface import KernelUse
from vllm_rocm.platforms.binding import Kernel

Calls = list[Callable[[], object]]


@dataclass(frozen=True)
class Probe:
    outputs: Callable[[Kernel], Sequence[Matrix]]  # compared, by row, with the reference's
    timed: Callable[[Kernel], tuple[Calls, int]]  # calls, and the bytes that each must move
    tolerance: float | Sequence[float]  # for all outputs, or for each
    reference: Kernel | None = None  # if not the operation's own


class Inputs:
    def __init__(self, device: DeviceSpec, use: KernelUse, cache_blocks: int) -> None:
        """`cache_blocks` is at least the number that the real cache will have."""
        self.use, self.shape, self.cache_blocks = use, use.shape, cache_blocks
        self.fill = parts_to_fill(device, use.shape.num_kv_heads)
        self.device, self.dtype = torch.device(device.torch_device), getattr(torch, use.shape.dtype)
        self.tolerance = TOLERANCE[use.shape.dtype]

    def random(self, *size: int, seed: int = 0) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(size, generator=generator, device=self.device, dtype=self.dtype)

    def cache(self, blocks: int) -> Tensor:
        size = (2, blocks, self.shape.num_kv_heads, self.use.block_size, self.shape.head_size)
        return torch.empty(size, device=self.device, dtype=getattr(torch, self.shape.cache_dtype))


def unquantized(reference: Kernel) -> Kernel:
    """Two right quantizers may break a tie apart, so each is held against the exact result."""
    return lambda *arguments: reference(*arguments[:-1], None)
