"""Weights as quantized files hold them: a short code for each number, and scales for groups."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from vllm_rocm.kernels.encodings.base import Encoded, View

Code = Literal["int4", "int8", "fp4", "fp8"]
BITS: dict[Code, int] = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}
Order = NDArray[np.int64]
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True, slots=True)
class Coded(Encoded):
    """A number is its code's value, less its group's zero, times that group's scale and a factor.

    The tensors may be mapped from a file. Nothing reads them before a share is asked for.
    """

    words: Tensor  # [rows, any], of any type. Codes fill a row from its lowest bits.
    scales: Tensor  # [rows, groups], of any floating type
    code: Code
    columns: int
    group: int  # columns that share a scale; 0: all
    zeros: Tensor | None = None  # uint8 [rows, groups]. None: for integers, the middle code
    factors: Tensor | None = None  # float32 [rows, 1]
    signed: bool = False  # the codes are int8, and so 128 less than they would otherwise be
    # The groups are runs of the columns in this order, and not in their own.
    order: Order | None = None
    is_sorted: bool = False  # it stands for the matrix whose columns are in that order

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.scales.shape[:-1], self.columns))

    def sorted(self) -> "Coded":
        return replace(self, is_sorted=True)

    def stored_codes(self, columns: slice, to_device: View) -> Tensor:
        """uint8 [rows, those columns]"""
        per_word = 8 * self.words.itemsize // BITS[self.code]
        words = self.words[:, columns.start // per_word : -(-columns.stop // per_word)]
        # A file's own layout is the quickest to copy.
        moved = to_device(words) if words.stride(1) == 1 else to_device(words.T).T
        first = columns.start % per_word
        return fields_of(moved, BITS[self.code])[:, first : first + columns.stop - columns.start]

    def codes(self, columns: slice, to_device: View) -> Tensor:
        """Those of `sorted`."""
        if self.order is None:
            codes = self.stored_codes(columns, to_device)
        else:
            picked = to_device(torch.from_numpy(self.order[columns]))
            codes = self.stored_codes(slice(0, self.columns), to_device)[:, picked]
        return codes ^ 0x80 if self.signed else codes

    def widened(self) -> Tensor:
        values = values_of(self.codes(slice(0, self.columns), lambda x: x), self.code)
        group = torch.arange(self.columns, device=values.device) // (self.group or self.columns)
        values -= middle_of(self.code) if self.zeros is None else self.zeros[:, group]
        values *= self.scales.float()[:, group]
        if self.factors is not None:
            values *= self.factors
        if self.order is None or self.is_sorted:
            return values
        return values[:, torch.from_numpy(self.order.argsort())]


def middle_of(code: Code) -> int:
    return 2 ** (BITS[code] - 1) if code.startswith("int") else 0


def fields_of(words: Tensor, bits: int) -> Tensor:
    """uint8, with the fields of each row's words side by side, the lowest first."""
    octets = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def values_of(codes: Tensor, code: Code, fp8: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    """In float32."""
    if code == "fp4":
        table = torch.tensor([*_FP4, *(-value for value in _FP4)], device=codes.device)
        return table[codes.int()]
    return (codes.view(fp8) if code == "fp8" else codes).float()


def to_int4(weight: Tensor, group: int) -> Coded:
    """Rounds to the nearest code. A scale's sign gives its group's largest number the code -8."""
    rows, columns = weight.shape
    groups = functional.pad(weight.float(), (0, -columns % group)).view(rows, -1, group)
    peaks = groups.gather(2, groups.abs().argmax(dim=2, keepdim=True))
    scales = (peaks / -8).bfloat16().float()  # which every device then holds exactly
    steps = (groups / scales).nan_to_num_(0, 0, 0).round_().clamp_(-8, 7)
    pairs = (steps + 8).to(torch.uint8).view(rows, -1, 2)
    words = pairs[..., 0] | pairs[..., 1] << 4
    return Coded(words, scales[..., 0], "int4", columns, group, dtype=weight.dtype)
