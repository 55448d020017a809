"""What a layer is built with. Through it, a layer declares its weights, cache and kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.cache_layout import NO_STATE, CacheNeed, LayerCache, StateNeed
from vllm_rocm.config import ModelShape
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.encodings.base import Encoding
from vllm_rocm.kernels.encodings.coded import Order
from vllm_rocm.kernels.encodings.plain import Plain
from vllm_rocm.layers.adapters import Adapters
from vllm_rocm.layers.vision import Vision
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Kernel
from vllm_rocm.ops.dispatch import Kernels
from vllm_rocm.pooling import Pooling
from vllm_rocm.weights.projection import Projection, SplitError, cuts_of, row_ranges
from vllm_rocm.weights.table import Parameter, Target, WeightTable


@dataclass
class Declarations:
    operations: list[Operation] = field(default_factory=list)  # each once
    caches: list[LayerCache] = field(default_factory=list)
    state: StateNeed = NO_STATE
    keep_drafts: Kernel | None = None  # applies a step's accepted rows to all of that state
    widest_mlp: int = 0  # of one rank

    def note_mlp(self, width: int) -> None:
        self.widest_mlp = max(self.widest_mlp, width)


@dataclass(frozen=True)
class LayerContext:
    shape: ModelShape
    block_size: int
    max_len: int
    group: Group
    device: torch.device
    kernels: Kernels
    weights: WeightTable
    encoding_of: Callable[[str], Encoding | None]  # by the name of a projection; None: plain
    order_of: Callable[[str], Order | None]  # of its inputs, if its groups are not runs of them
    stored_cache_scales: Callable[[str], tuple[float, float]]  # by the name of an attention
    pads_experts: bool
    pads_plain: bool  # the dense weights that are not encoded
    whole_experts: bool  # a rank holds some of them whole, and not a slice of each
    wants_draft_head: bool
    vision: Vision | None = None  # if it takes images
    adapters: Adapters | None = None  # if requests may name any
    pooling: Pooling | None = None
    num_drafts: int = 0
    in_draft_head: bool = False
    declared: Declarations = field(default_factory=Declarations)

    def kernel(self, operation: Operation) -> Kernel:
        if operation not in self.declared.operations:
            self.declared.operations.append(operation)
        return self.kernels.of(operation)

    def optional_kernel(self, operation: Operation) -> Kernel | None:
        """None where only the reference could run it."""
        kernel = self.kernel(operation)
        return kernel if self.kernels.choices.has_kernel(operation) else None

    def cache(self, need: CacheNeed, window: int = 0, groups: int = 1) -> int:
        """The layer's index in every step's `layers`. Its heads read the cache in `groups`."""
        self.declared.caches.append(LayerCache(need, window, self.in_draft_head, groups))
        return len(self.declared.caches) - 1

    def state(self, need: StateNeed) -> int:
        """The layer's first row in the state of every sequence."""
        first, width = self.declared.state
        assert not first or width == need.width, "all rows have one width"
        self.declared.state = need._replace(rows=first + need.rows)
        return first

    @property
    def plain(self) -> Plain:
        """For a weight that a GEMM reads."""
        return Plain(self.shape.dtype, padded=self.pads_plain)

    def fuses(self, first: Projection, second: Projection) -> bool:
        """Whether one GEMM can read both."""
        ours, theirs = (np.asarray(self.order_of(part.name)) for part in (first, second))
        same_encoding = self.encoding_of(first.name) == self.encoding_of(second.name)
        return same_encoding and np.array_equal(ours, theirs)

    def matrix(self, parts: Sequence[Projection], encoding: Encoding) -> Parameter:
        """The projections, one under the other."""
        parameter = self._allocate(parts, encoding)
        self._expect(parts, parameter, None)
        return parameter

    def stack(self, matrices: Sequence[Sequence[Projection]], encoding: Encoding) -> Parameter:
        """[matrices, outputs, inputs]"""
        parameter = self._allocate(matrices[0], encoding, len(matrices))
        if self.device.type != "meta":  # a survey loads nothing, and experts have many names
            for index, parts in enumerate(matrices):
                self._expect(parts, parameter, index)
        return parameter

    def filters(self, parts: Sequence[Projection]) -> Tensor:
        """A convolution, as float32 [taps, channels]."""
        stored = cast(Tensor, self.matrix(parts, Plain("float32")).value)
        by_tap = stored.new_empty(stored.T.shape)
        self.weights.after_loading.append(partial(by_tap.copy_, stored.T))
        return by_tap

    def bias(self, parts: Sequence[Projection]) -> Tensor:
        return self.biases([parts])[0]

    def biases(self, matrices: Sequence[Sequence[Projection]]) -> Tensor:
        """[matrices, outputs]"""
        ranges = row_ranges(matrices[0])
        parameter = self.weights.allocate(Plain(self.shape.dtype), len(matrices), ranges[-1].stop)
        for index, parts in enumerate(matrices):
            for part, rows in zip(parts, ranges, strict=True):
                target = Target(parameter, (part.outputs,), part.index[:1], rows, index, part)
                self.weights.targets[f"{part.name}.bias"] = target
        return cast(Tensor, parameter.value)

    def replicated(self, name: str, *shape: int, dtype: str | None = None) -> Tensor:
        return self.replicated_in(Plain(dtype or self.shape.dtype), name, *shape)

    def replicated_in(self, encoding: Plain, name: str, *shape: int) -> Tensor:
        parameter = self.weights.allocate(encoding, *shape)
        self.weights.targets[name] = Target(parameter, shape)
        return cast(Tensor, parameter.value)

    def by_head(self, name: str, heads: int) -> Tensor:
        """A float32 number for each of this rank's heads."""
        share = self.shard("attention heads", heads)
        parameter = self.weights.allocate(Plain("float32"), share.stop - share.start)
        self.weights.targets[name] = Target(parameter, (heads,), (share,))
        return cast(Tensor, parameter.value)

    def shard(self, what: str, count: int, unit: int = 1, *, replicate: bool = False) -> slice:
        """This rank's share of `count` things of `unit` rows each.

        With `replicate`, several ranks share a thing if there are fewer things than ranks.
        """
        rank, size = self.group.rank, self.group.size
        if count % size and not (replicate and size % count == 0):
            raise SplitError(f"{count} {what} cannot be split over {size} ranks")
        first = rank * count // size
        return slice(first * unit, (first + max(1, count // size)) * unit)

    def _allocate(self, parts: Sequence[Projection], encoding: Encoding, *count: int) -> Parameter:
        first, unit = parts[0], encoding.column_unit
        if (inputs := first.size[1]) != first.inputs and inputs % unit:
            raise SplitError(
                f"The {first.inputs} inputs of {first.name} cannot be split over "
                f"{self.group.size} ranks: that would cut through {encoding.label} blocks of {unit}"
            )
        if inputs != first.inputs:
            encoding = encoding.with_shares_of(inputs)
        outputs = sum(part.size[0] for part in parts)
        return self.weights.allocate(encoding.cut_at(cuts_of(parts)), *count, outputs, inputs)

    def _expect(
        self, parts: Sequence[Projection], parameter: Parameter, matrix: int | None
    ) -> None:
        for part, rows in zip(parts, row_ranges(parts), strict=True):
            target = Target(parameter, (part.outputs, part.inputs), part.index, rows, matrix, part)
            self.weights.targets[f"{part.name}.weight"] = target
