"""LoRA adapters beside a model's GEMMs. Each has a place in fixed stacks, which graphs can hold."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm.kernels.adapters import AdapterStacks, held_rank
from vllm_rocm.kernels.encodings.coded import Order
from vllm_rocm.ops.common.probe import Kernel
from vllm_rocm.weights.projection import Projection, row_ranges
from vllm_rocm.weights.upload import Uploader


class Factors(NamedTuple):
    """An adapter adds `up @ down` to a whole projection."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


class _Gemm(NamedTuple):
    parts: Sequence[Projection]
    input_order: Order | None  # in which the layer before it gives its results
    stacks: AdapterStacks


class Adapters:
    """Those of one model on one rank."""

    def __init__(self, places: int, rank: int) -> None:
        self.places, self.rank = places, held_rank(rank)
        self._gemms: list[_Gemm] = []
        self._of_tokens: Tensor | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Of the projections that an adapter may change, by name."""
        parts = (part for gemm in self._gemms for part in gemm.parts)
        return {part.name: (part.outputs, part.inputs) for part in parts}

    def declare(
        self, parts: Sequence[Projection], input_order: Order | None, down: Tensor, up: Tensor
    ) -> AdapterStacks:
        stacks = AdapterStacks.of(down.zero_(), up.zero_(), [part.size[0] for part in parts])
        self._gemms.append(_Gemm(parts, input_order, stacks))
        return stacks

    @contextmanager
    def applied(self, places: Tensor | None) -> Iterator[None]:
        """For one forward pass, with a place for each token. With None, no adapter runs."""
        self._of_tokens = places
        try:
            yield
        finally:
            self._of_tokens = None

    def add(self, kernel: Kernel, out: Tensor, x: Tensor, stacks: AdapterStacks) -> Tensor:
        if (places := self._of_tokens) is not None:
            if len(places) != len(x):
                raise RuntimeError("Adapters need every GEMM to take one row for each token")
            kernel(out := out.contiguous(), x.contiguous(), places, stacks)
        return out

    def load(self, place: int, factors: Mapping[str, Factors]) -> None:
        """This rank's share. A sum over ranks then adds up the adapter's part with the rest."""
        uploader = Uploader(self._gemms[0].stacks.up.device)
        for parts, input_order, stacks in self._gemms:
            downs, ups = stacks.down[:, place].zero_(), stacks.up[:, place].zero_()
            for part, held, rows in zip(parts, downs, row_ranges(parts), strict=True):
                if part.name not in factors:
                    continue
                down, up = factors[part.name]
                if input_order is not None:
                    down = down[:, torch.from_numpy(input_order)]
                if part.row_order is not None:
                    up = up[torch.from_numpy(part.row_order)]
                for whole, share in (held, down[:, part.index[1]]), (ups[rows], up[part.index[0]]):
                    uploader.copy(whole[: len(share), : share.shape[1]], share)
