"""FP8 tensors: the two formats, their scales, and conversion in plain torch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm.config import Fp8Config

BLOCK = 128
SMALLEST_PEAK = 1e-10  # stands in for the largest magnitude of a block of zeros
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
_TOKEN_ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class Scaled:
    """FP8 numbers, which stand for their product with a scale.

    A scale covers 1 or 128 rows, by 128 or all columns. The shape of `scales` says which.
    """

    values: Tensor  # [..., rows, columns]
    scales: Tensor  # float32
    dtype: torch.dtype  # of the numbers that they stand for

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    @property
    def block_rows(self) -> int:
        return 1 if self.scales.shape[-2] == self.values.shape[-2] else BLOCK

    @property
    def blockwise(self) -> bool:
        return self.scales.shape[-1] > 1

    def __getitem__(self, index: int) -> "Scaled":
        """One matrix of a stack."""
        return Scaled(self.values[index], self.scales[index], self.dtype)

    def widened(self) -> Tensor:
        """In float32."""
        rows, columns = self.shape[-2:]
        scales = self.scales.repeat_interleave(self.block_rows, dim=-2)[..., :rows, :]
        if self.blockwise:
            scales = scales.repeat_interleave(BLOCK, dim=-1)[..., :columns]
        return self.values.float().mul_(scales)


Matrix = Tensor | Scaled


def widened(x: Matrix) -> Tensor:
    return x.widened() if isinstance(x, Scaled) else x.float()


def parts_of(x: Matrix) -> tuple[Tensor, Tensor | None]:
    """Its numbers, and their scales if it has any."""
    return (x.values, x.scales) if isinstance(x, Scaled) else (x, None)


def address_of(x: Matrix) -> int:
    return parts_of(x)[0].data_ptr()


def dtype_of(fp8: Fp8Config) -> torch.dtype:
    return FNUZ if fp8.format == "e4m3fnuz" else FN


def as_bytes(x: Tensor) -> Tensor:
    """FP8 as int8, for code that has no such type. Other tensors stay as they are."""
    return x.view(torch.int8) if x.itemsize == 1 else x


def value_if_read_as_fn(dtype: torch.dtype) -> float:
    """What a byte is worth beside the same byte in e4m3fn, as which kernels widen both formats."""
    return 0.5 if dtype == FNUZ else 1.0


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """torch's own cast turns what is too large into NaN."""
    limit = torch.finfo(dtype).max
    return x.clamp(-limit, limit).to(dtype)


def to_fnuz(weight: Scaled) -> Scaled:
    """The same numbers. Bytes stay and scales double, but minus zero and NaN are spelt apart."""
    bits = weight.values.view(torch.uint8)
    bits = bits.masked_fill(bits == 0x80, 0).masked_fill_(bits & 0x7F == 0x7F, 0x80)
    return Scaled(bits.view(FNUZ), weight.scales * 2, weight.dtype)


def quantize_blocks(x: Tensor, block_rows: int, fp8: Fp8Config) -> Scaled:
    """Each block's largest magnitude becomes the format's largest number, or nearly."""
    (rows, columns), dtype = x.shape, dtype_of(fp8)
    block_columns = BLOCK if fp8.blockwise else columns
    whole = functional.pad(x.float(), (0, -columns % block_columns, 0, -rows % block_rows))
    blocks = whole.view(len(whole) // block_rows, block_rows, -1, block_columns)
    peaks = blocks.abs().amax(dim=(1, 3), keepdim=True).clamp_(min=SMALLEST_PEAK)
    scales = peaks / torch.finfo(dtype).max
    if fp8.power_of_two:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    values = narrow((blocks / scales).view(whole.shape)[:rows, :columns], dtype)
    return Scaled(values, scales[:, 0, :, 0], x.dtype)


def empty_activations(like: Tensor, size: int, fp8: Fp8Config) -> Scaled:
    """In the layout of torch's scaled matmul: scales by column, and spare rows after the last."""
    tokens, groups = len(like), math.ceil(size / BLOCK) if fp8.blockwise else 1
    rows = -(-tokens // _TOKEN_ALIGNMENT) * _TOKEN_ALIGNMENT
    values = like.new_empty(rows, size, dtype=dtype_of(fp8))
    scales = like.new_empty(groups, rows, dtype=torch.float32)
    return Scaled(values[:tokens], scales.T[:tokens], like.dtype)
