"""What every encoding of weights offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from vllm_rocm.config import Fp8Config

View = Callable[[Tensor], Tensor]
DUMMY_RANGE = 1e-3  # vLLM's, so that both engines are timed on like numbers
_WIDENED_AT_ONCE = 2**23


@dataclass(frozen=True, slots=True)
class Encoded:
    """A matrix, or a stack of them, as several tensors that all have their rows second to last.

    It is no ABC, which would slow the `isinstance` of every launch.
    """

    dtype: torch.dtype = field(kw_only=True)  # of the numbers that it stands for

    @property
    def shape(self) -> torch.Size:
        raise NotImplementedError

    def widened(self) -> Tensor:
        """In float32. With this alone, the references can run it."""
        raise NotImplementedError

    def rows(self: "E", rows: slice) -> "E":
        return self.viewed(lambda tensor: tensor[rows])

    def viewed(self: "E", view: View) -> "E":
        views: dict[str, Any] = {name: view(tensor) for name, tensor in self.tensors.items()}
        return replace(self, **views)

    def __getitem__(self: "E", index: int) -> "E":
        """One matrix of a stack."""
        return self.viewed(lambda tensor: tensor[index])

    @property
    def tensors(self) -> dict[str, Tensor]:
        values = ((each.name, getattr(self, each.name)) for each in fields(self))
        return {name: value for name, value in values if isinstance(value, Tensor)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


E = TypeVar("E", bound=Encoded)
Matrix = Tensor | Encoded


def widened(x: Matrix) -> Tensor:
    return x.float() if isinstance(x, Tensor) else x.widened()


def times(x: Tensor, weight: Matrix) -> Tensor:
    """float32 x times weight^T. Widening a whole head at once could fill a small card."""
    n, k = weight.shape
    step = -(-_WIDENED_AT_ONCE // (k * 128)) * 128  # whole blocks of FP8
    runs = (slice(first, min(first + step, n)) for first in range(0, n, step))
    pieces = (weight[rows] if isinstance(weight, Tensor) else weight.rows(rows) for rows in runs)
    return torch.cat([x @ widened(piece).T for piece in pieces], dim=1)


def viewed(x: Matrix, view: View) -> Matrix:
    return view(x) if isinstance(x, Tensor) else x.viewed(view)


def tensors_of(x: Matrix) -> list[Tensor]:
    return [x] if isinstance(x, Tensor) else list(x.tensors.values())


def address_of(x: Matrix) -> int:
    return tensors_of(x)[0].data_ptr()


@dataclass(frozen=True)
class Encoding(ABC):
    dtype: str  # the model's
    padded: bool = field(default=False, kw_only=True)  # see padding.py

    PREFIX: ClassVar[str]  # of the names of its operations, which tuning files store

    @property
    @abstractmethod
    def label(self) -> str:
        """For messages."""

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def input_form(self) -> Fp8Config | None:
        """How a GEMM's input is to be quantized, if at all."""
        return None

    @property
    def column_unit(self) -> int:
        """A rank's share of the inputs must be a multiple of this."""
        return 1

    @property
    def pads_shares(self) -> bool:
        """Whether a feed-forward block gains channels of zeros where ranks would cut a unit."""
        return False

    @property
    def triton_bytes(self) -> float | None:
        """Of one weight in `kernels/triton/product.py`. None: that loop cannot read it."""
        return None

    def cut_at(self, rows: Sequence[int]) -> "Encoding":
        """The variant for a matrix in which shares of projections begin at these rows."""
        return self

    def with_shares_of(self, inputs: int) -> "Encoding":
        """The variant for a matrix of which each rank has so many inputs."""
        return self

    @abstractmethod
    def empty(self, shape: tuple[int, ...], device: torch.device) -> Matrix: ...

    @abstractmethod
    def share_of(self, source: Matrix, index: tuple[slice, ...], to_device: View) -> Matrix:
        """A part of a file's tensor, in this encoding. It may stay on the host.

        The source is what a dialect reads, or plain. It is mapped, so touch only what is needed.
        """

    @abstractmethod
    def randomize(self, weight: Matrix, generator: torch.Generator) -> None:
        """With dummy weights, within `DUMMY_RANGE`."""

    def for_probes(self, shape: tuple[int, ...], device: torch.device, seed: int = 0) -> Matrix:
        """Weights that keep the size of their input. An encoding needs them once it has kernels."""
        raise NotImplementedError
