"""Where each tensor of a checkpoint goes. A start loads through it, and so can a running engine."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vllm_rocm.kernels.encodings.base import Encoding, Matrix, address_of, tensors_of, viewed
from vllm_rocm.kernels.encodings.coded import Coded
from vllm_rocm.weights.projection import Projection
from vllm_rocm.weights.upload import Uploader


@dataclass
class Parameter:
    """What kernels read. Loading writes into it, so its address stays, unless it is packed."""

    value: Matrix
    encoding: Encoding
    pack: Callable[[Tensor], Tensor] | None = None  # into oneDNN's layout, which cannot be written
    is_packed: bool = False

    def unpacked(self) -> Matrix:
        if self.is_packed and isinstance(self.value, Tensor):
            self.value, self.is_packed = self.value.to_dense(), False
        return self.value

    def settle(self) -> None:
        if self.pack and not self.is_packed and isinstance(self.value, Tensor):
            self.value, self.is_packed = self.pack(self.value), True


@dataclass(frozen=True, slots=True)
class Target:
    """The part `index` of a checkpoint's tensor of `shape` goes to these rows of a parameter."""

    parameter: Parameter
    shape: tuple[int, ...]
    index: tuple[slice, ...] = (slice(None),)
    rows: slice | None = None  # None: all
    matrix: int | None = None  # of a stack
    projection: Projection | None = None  # if it is the weight or the bias of one

    def view(self) -> Matrix:
        whole = self.parameter.unpacked()
        whole = whole if self.matrix is None else whole[self.matrix]
        if self.rows is None:
            return whole
        return whole[self.rows] if isinstance(whole, Tensor) else whole.rows(self.rows)

    def in_order(self, tensor: Matrix) -> Matrix:
        if self.projection and self.projection.sorts and isinstance(tensor, Coded):
            tensor = tensor.sorted()
        if self.projection and self.projection.row_order is not None:
            order = torch.from_numpy(self.projection.row_order)
            tensor = viewed(tensor, lambda each: each[order])
        return tensor


class WeightTable:
    def __init__(self, device: torch.device) -> None:
        self.targets: dict[str, Target] = {}  # by name in the checkpoint
        self.foreign: set[str] = set()  # names that only other ranks load
        self.after_loading: list[Callable[[], object]] = []  # for what follows from the weights
        self.discarded: set[str] = set()  # by sleep, and not loaded since
        self.nbytes = 0
        self._device = device
        self.parameters: list[Parameter] = []

    def allocate(self, encoding: Encoding, *shape: int) -> Parameter:
        value = encoding.empty(shape, self._device)
        self.nbytes += sum(tensor.untyped_storage().nbytes() for tensor in tensors_of(value))
        self.parameters.append(Parameter(value, encoding))
        return self.parameters[-1]

    def load(self, name: str, tensor: Matrix) -> None:
        """Takes this rank's share of a whole tensor, and encodes it. `finish` must follow."""
        if (target := self.targets.get(name)) is None:
            if name in self.foreign:
                return
            raise ValueError(f"{name} is unexpected")
        if tensor.shape != target.shape:
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, not {list(target.shape)}")
        self._write(name, target, tensor)
        self.discarded.discard(name)

    def _write(self, name: str, target: Target, tensor: Matrix) -> None:
        parts, encoding = tensors_of(target.view()), target.parameter.encoding
        if is_padded := target.projection and target.projection.is_padded:
            for held in parts:
                held.zero_()
            if any(each.start == each.stop for each in target.index):
                return
        try:
            share = encoding.share_of(target.in_order(tensor), target.index, self._uploader.moved)
        except ValueError as error:
            raise ValueError(f"{name} cannot be used: {error}") from None
        for whole, new in zip(parts, tensors_of(share), strict=True):
            held = whole[tuple(map(slice, new.shape))] if is_padded else whole
            assert held.shape == new.shape, f"the share of {name} would be broadcast"
            self._uploader.copy(held, new)

    def randomize(self) -> None:
        generator = torch.Generator(self._device).manual_seed(0)
        for target in self.targets.values():
            target.parameter.encoding.randomize(target.view(), generator)
        self.discarded.clear()

    def finish(self) -> None:
        """On all ranks at once. Graphs hold the scales of an FP8 cache, which this fits anew."""
        vars(self).pop("_uploader", None)  # frees its pinned buffers
        for step in self.after_loading:
            step()
        for parameter in self.parameters:  # one at a time, so each frees its memory for the next
            parameter.settle()

    def names_by_address(self) -> dict[int, str]:
        """Only while nothing is to be packed."""
        return {address_of(target.view()): name for name, target in self.targets.items()}

    @cached_property
    def _uploader(self) -> Uploader:
        return Uploader(self._device)
