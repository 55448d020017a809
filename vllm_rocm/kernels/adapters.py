"""The adapters of one GEMM, as kernels read them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm.kernels.tiles import padded

COLUMNS = 64  # of all adapters' ranks side by side, kernels take so many at a time


def held_rank(rank: int) -> int:
    """It divides `COLUMNS` or is a multiple of them, and suits matrix instructions."""
    return padded(rank) if rank < COLUMNS else rank + -rank % COLUMNS


class AdapterStacks(NamedTuple):
    """Each adapter has a place. What it leaves of that is zero, and all numbers are finite."""

    down: Tensor  # [projections, places, rank, inputs]
    up: Tensor  # [outputs, places, rank], times each adapter's scale
    sizes: tuple[int, ...]  # the outputs of each projection
    projection_of: Tensor  # each output, as int32

    @staticmethod
    def of(down: Tensor, up: Tensor, sizes: Sequence[int]) -> "AdapterStacks":
        owners = [torch.full((size,), at, dtype=torch.int32) for at, size in enumerate(sizes)]
        return AdapterStacks(down, up, tuple(sizes), torch.cat(owners).to(up.device))


class AdapterTiles(NamedTuple):
    down_tokens: int
    runs: int  # programs that share the inputs, at a rank of 16
    up_tokens: int
    outputs: int

    def __str__(self) -> str:
        return "x".join(map(str, self))
