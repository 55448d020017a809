"""FP8 weights and activations: the two formats, their scales, and conversion in plain torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.encodings.base import DUMMY_RANGE, Encoded, Encoding, Matrix, View
from vllm_rocm.kernels.encodings.padding import empty_weight

BLOCK = 128
SMALLEST_PEAK = 1e-10  # stands in for the largest magnitude of a block of zeros
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
_TOKEN_ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class Scaled(Encoded):
    """FP8 numbers, which stand for their product with a scale.

    A scale covers 1 or 128 rows, by 128 or all columns. The shape of `scales` says which.
    """

    values: Tensor  # [..., rows, columns]
    scales: Tensor  # float32

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def block_rows(self) -> int:
        return 1 if self.scales.shape[-2] == self.values.shape[-2] else BLOCK

    @property
    def blockwise(self) -> bool:
        return self.scales.shape[-1] > 1

    def __getitem__(self, index: int) -> "Scaled":
        return Scaled(self.values[index], self.scales[index], dtype=self.dtype)

    def rows(self, rows: slice) -> "Scaled":
        unit = self.block_rows
        scales = self.scales[rows.start // unit : -(-rows.stop // unit)]
        return Scaled(self.values[rows], scales, dtype=self.dtype)

    def widened(self) -> Tensor:
        """In float32."""
        rows, columns = self.shape[-2:]
        scales = self.scales.repeat_interleave(self.block_rows, dim=-2)[..., :rows, :]
        if self.blockwise:
            scales = scales.repeat_interleave(BLOCK, dim=-1)[..., :columns]
        return self.values.float().mul_(scales)


@dataclass(frozen=True)
class Fp8(Encoding):
    config: Fp8Config
    whole_blocks: bool = True  # False: each row has a copy of its block's scale

    PREFIX = "fp8_"
    label = "FP8"
    triton_bytes = 1

    @property
    def input_form(self) -> Fp8Config | None:
        return self.config if self.config.activations else None

    @property
    def column_unit(self) -> int:
        return BLOCK if self.config.blockwise else 1

    @property
    def block_rows(self) -> int:
        """How many rows share a scale."""
        return BLOCK if self.config.blockwise and self.whole_blocks else 1

    def cut_at(self, rows: Sequence[int]) -> "Fp8":
        return (
            replace(self, whole_blocks=False) if any(r % self.column_unit for r in rows) else self
        )

    def empty(self, shape: tuple[int, ...], device: torch.device) -> Scaled:
        *stack, n, k = shape
        size = (*stack, -(-n // self.block_rows), -(-k // BLOCK) if self.config.blockwise else 1)
        return Scaled(
            empty_weight(shape, dtype_of(self.config), device, padded=self.padded),
            torch.empty(size, dtype=torch.float32, device=device),
            dtype=self.torch_dtype,
        )

    def share_of(self, source: Matrix, index: tuple[slice, ...], to_device: View) -> Scaled:
        if not (isinstance(source, Scaled) and self._keeps_the_numbers_of(source)):
            # Quantize only the blocks that this share has a part of.
            around = [slice(s.start // BLOCK * BLOCK, -(-s.stop // BLOCK) * BLOCK) for s in index]
            wide = source if isinstance(source, Tensor) else source.widened()
            source = quantize_blocks(to_device(wide[tuple(around)]), self.column_unit, self.config)
            index = tuple(
                slice(inner.start - outer.start, inner.stop - outer.start)
                for inner, outer in zip(index, around, strict=True)
            )
        rows, columns = index
        groups = slice(columns.start // BLOCK, -(-columns.stop // BLOCK))
        by_row = source.scales
        if source.block_rows > 1:
            by_row = by_row.repeat_interleave(BLOCK, dim=0)
        scales = by_row[rows, groups if self.config.blockwise else slice(1)]
        share = Scaled(source.values[index], scales[:: self.block_rows], dtype=self.torch_dtype)
        if share.values.dtype != dtype_of(self.config):
            share = to_fnuz(replace(share, values=to_device(share.values)))
        return share

    def _keeps_the_numbers_of(self, source: Scaled) -> bool:
        groups = -(-source.shape[1] // BLOCK) if self.config.blockwise else 1
        return (
            source.values.dtype in (FN, dtype_of(self.config)) and source.scales.shape[1] == groups
        )

    def randomize(self, weight: Matrix, generator: torch.Generator) -> None:
        assert isinstance(weight, Scaled)
        limit, wide = torch.finfo(weight.values.dtype).max, weight.scales.new_empty(weight.shape)
        weight.values.copy_(wide.uniform_(-limit, limit, generator=generator))
        weight.scales.fill_(DUMMY_RANGE / limit)

    def for_probes(self, shape: tuple[int, ...], device: torch.device, seed: int = 0) -> Scaled:
        """Its scales vary widely."""
        weight, generator = self.empty(shape, device), torch.Generator(device).manual_seed(seed)
        for matrix in weight.values if len(shape) > 2 else [weight.values]:
            numbers = torch.randn(
                shape[-2:], generator=generator, device=device, dtype=weight.dtype
            )
            matrix.copy_(narrow(numbers * 64, matrix.dtype))
        weight.scales.uniform_(0.3, 1.3, generator=generator).mul_(shape[-1] ** -0.5 / 64)
        return weight


def parts_of(x: Matrix) -> tuple[Tensor, Tensor | None]:
    """Its numbers, and their scales if it has any."""
    if isinstance(x, Scaled):
        return x.values, x.scales
    assert isinstance(x, Tensor)
    return x, None


def dtype_of(fp8: Fp8Config) -> torch.dtype:
    return FNUZ if fp8.format == "e4m3fnuz" else FN


def as_bytes(x: Tensor) -> Tensor:
    """FP8 as int8, for code that has no such type. Other tensors stay as they are."""
    return x.view(torch.int8) if x.itemsize == 1 else x


def value_if_read_as_fn(dtype: torch.dtype) -> float:
    """What a byte is worth beside the same byte in e4m3fn, as which attention reads both."""
    return 0.5 if dtype == FNUZ else 1.0


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """torch's own cast turns what is too large into NaN."""
    limit = torch.finfo(dtype).max
    return x.clamp(-limit, limit).to(dtype)


def to_fnuz(weight: Scaled) -> Scaled:
    """The same numbers. Bytes stay and scales double, but minus zero and NaN are spelt apart."""
    bits = weight.values.view(torch.uint8)
    bits = bits.masked_fill(bits == 0x80, 0).masked_fill_(bits & 0x7F == 0x7F, 0x80)
    return Scaled(bits.view(FNUZ), weight.scales * 2, dtype=weight.dtype)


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
    return Scaled(values, scales[:, 0, :, 0], dtype=x.dtype)


def empty_activations(like: Tensor, size: int, fp8: Fp8Config) -> Scaled:
    """In the layout of torch's scaled matmul: scales by column, and spare rows after the last."""
    tokens, groups = len(like), math.ceil(size / BLOCK) if fp8.blockwise else 1
    rows = -(-tokens // _TOKEN_ALIGNMENT) * _TOKEN_ALIGNMENT
    values = like.new_empty(rows, size, dtype=dtype_of(fp8))
    scales = like.new_empty(groups, rows, dtype=torch.float32)
    return Scaled(values[:tokens], scales.T[:tokens], dtype=like.dtype)
