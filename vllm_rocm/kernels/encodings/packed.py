"""Integers, FP4 or FP8 with scales for short groups, in the one layout that all kernels read.

A row is padded to blocks of 128 columns, and a block is four steps of 32. A slab is 32 int16 of
every row. Field j of its int16 number i is the code of column i in its step j. So it holds four
steps of 4-bit codes, or two of 8-bit codes. A lane that loads 16 bytes of it gets eight
neighbouring columns of each step, as matrix instructions want them, and masks out two at a time.

Each row has a float32 factor, which brings its scales into the range of a narrow type. Those of FP4
are bytes: a float16's exponent and its first three bits of mantissa, times 2^-14. The others are
float16, or float32 in a float32 model. That holds every published 16-bit or 8-bit scale exactly,
unless it is under a millionth of the largest in its row.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm.kernels.encodings import fp8
from vllm_rocm.kernels.encodings.base import DUMMY_RANGE, Encoded, Encoding, Matrix, View
from vllm_rocm.kernels.encodings.coded import BITS, Code, Coded, middle_of, to_int4, values_of

BLOCK, STEP = 128, 32
FP4_SCALE_UNIT = 2.0**-14
_LARGEST_VALUE = {"int4": 8, "int8": 128, "fp4": 6, "fp8": 448}
_NUMBERS_AT_ONCE = 2**24  # of a share, so that repacking needs little memory


@dataclass(frozen=True, slots=True)
class Packed(Encoded):
    codes: Tensor  # int16 [..., slabs, rows, 32]
    # [..., blocks, rows, groups of a block]. If a block is one group: its scale and its zero.
    scales: Tensor
    zeros: Tensor | None  # uint8, like the scales, for asymmetric groups of 32
    factors: Tensor  # [..., rows, 1]
    encoding: "Grouped"
    columns: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.factors.shape[:-1], self.columns))

    def rows(self, rows: slice) -> "Packed":
        return self.viewed(lambda tensor: tensor[..., rows, :])

    def widened(self) -> Tensor:
        kind, bits = self.encoding, BITS[self.encoding.code]
        shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=self.codes.device)
        fields = self.codes.transpose(-2, -3).unsqueeze(-2) >> shifts[:, None]
        codes = (fields & 2**bits - 1).to(torch.uint8).flatten(-3)
        values = values_of(codes, kind.code, kind.fp8_dtype).unflatten(-1, (-1, kind.held_group))
        scales, zeros = self.scales, self.zeros
        if kind.held_group == BLOCK:
            scales, zeros = scales.split(1, dim=-1)
        if kind.code == "fp4":
            scales = (scales.short() << 7).view(torch.float16).float() * FP4_SCALE_UNIT
        values -= middle_of(kind.code) if zeros is None else _by_row(zeros)
        values *= _by_row(scales)
        return torch.mul(values.flatten(-2)[..., : self.columns], self.factors)


@dataclass(frozen=True)
class Grouped(Encoding):
    code: Code
    group: int  # as in `Coded`: 0 or a multiple of 32, or for FP4 16 or 32
    asymmetric: bool = False
    fnuz: bool = False  # FP8 is held in that format
    cuts_blocks: bool = False  # ranks' shares of the inputs do not begin where blocks do

    PREFIX = "packed_"
    pads_shares = True

    @property
    def label(self) -> str:
        if self.code.startswith("int"):
            return self.code
        return "NVFP4" if self.group == 16 else f"MX{self.code.upper()}"

    @property
    def held_group(self) -> int:
        """Longer groups repeat their scales."""
        is_long = self.group % BLOCK == 0 and not (self.group and self.cuts_blocks)
        return BLOCK if is_long else min(self.group, STEP)

    @property
    def fp8_dtype(self) -> torch.dtype:
        return fp8.FNUZ if self.fnuz else fp8.FN

    @property
    def column_unit(self) -> int:
        return min(self.group, STEP) or 1

    @property
    def triton_bytes(self) -> float | None:
        return None if self.dtype == "float32" else BITS[self.code] / 8

    def with_shares_of(self, inputs: int) -> "Grouped":
        return replace(self, cuts_blocks=inputs % BLOCK > 0)

    def empty(self, shape: tuple[int, ...], device: torch.device) -> Packed:
        *stack, rows, columns = shape
        blocks, is_long = -(-columns // BLOCK), self.held_group == BLOCK

        def empty(planes: int, width: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(*stack, planes, rows, width, dtype=dtype, device=device)

        return Packed(
            empty(blocks * BITS[self.code] // 4, STEP, torch.int16),
            empty(blocks, 2 if is_long else BLOCK // self.held_group, self._scale_dtype),
            empty(blocks, BLOCK // STEP, torch.uint8) if self.asymmetric and not is_long else None,
            torch.empty(*stack, rows, 1, dtype=torch.float32, device=device),
            self,
            columns,
            dtype=self.torch_dtype,
        )

    def share_of(self, source: Matrix, index: tuple[slice, ...], to_device: View) -> Packed:
        rows, columns = index
        size = rows.stop - rows.start, columns.stop - columns.start
        share = self.empty(size, to_device(torch.empty(1)).device)
        step = max(1, _NUMBERS_AT_ONCE // size[1])
        for first in range(0, size[0], step):
            taken = slice(rows.start + first, min(rows.start + first + step, rows.stop))
            piece = share.rows(slice(first, first + step))
            if isinstance(source, Coded):
                self._fill(piece, source.rows(taken), columns, to_device)
            else:
                assert self.code == "int4"
                wide = source[taken] if isinstance(source, Tensor) else source.rows(taken).widened()
                coded = to_int4(to_device(wide[:, columns]), self.group)
                self._fill(piece, coded, slice(0, size[1]), to_device)
        return share

    def randomize(self, weight: Matrix, generator: torch.Generator) -> None:
        assert isinstance(weight, Packed)
        self._randomize(weight, generator, DUMMY_RANGE)

    def for_probes(self, shape: tuple[int, ...], device: torch.device, seed: int = 0) -> Packed:
        weight, generator = self.empty(shape, device), torch.Generator(device).manual_seed(seed)
        self._randomize(weight, generator, 6 * shape[-1] ** -0.5)
        return weight

    @property
    def _scale_dtype(self) -> torch.dtype:
        wide = torch.float32 if self.dtype == "float32" else torch.float16
        return torch.uint8 if self.code == "fp4" else wide

    def _fill(self, held: Packed, source: Coded, columns: slice, to_device: View) -> None:
        assert source.code == self.code
        assert source.order is None or source.is_sorted
        width, size = -(-held.columns // BLOCK) * BLOCK, self.held_group
        codes = functional.pad(source.codes(columns, to_device), (0, width - held.columns))
        starts = torch.arange(0, width, size, device=codes.device).clamp(max=held.columns - 1)
        groups = (starts + columns.start) // (source.group or source.columns)
        scales, factors = self._scales_and_factors(source, to_device)
        scales = scales[:, groups]
        if self.code == "fp4":
            scales = (scales / FP4_SCALE_UNIT).half().view(torch.int16) >> 7
            codes = codes * (scales >= 8).repeat_interleave(size, dim=1)  # no byte stands for zero
            scales = scales.clamp(min=8)
        if self.fnuz:
            as_fn = fp8.Scaled(codes.view(fp8.FN), factors, dtype=held.dtype)
            values, doubled = fp8.parts_of(fp8.to_fnuz(as_fn))
            assert doubled is not None
            codes, factors = values.view(torch.uint8), doubled
        zeros = torch.full_like(scales, middle_of(self.code))
        if source.zeros is not None:
            zeros = to_device(source.zeros)[:, groups].to(scales.dtype)

        bits = BITS[self.code]
        steps = codes.view(len(codes), -1, 16 // bits, STEP).short().unbind(2)
        slabs = sum((each << bits * j for j, each in enumerate(steps[1:], 1)), steps[0])
        if size == BLOCK:
            scales = torch.stack([scales, zeros], dim=-1)
        for part, new in ((held.codes, slabs), (held.scales, scales), (held.zeros, zeros)):
            if part is not None:
                part.copy_(new.reshape(len(new), len(part), -1).transpose(0, 1))
        held.factors.copy_(factors)

    def _scales_and_factors(self, source: Coded, to_device: View) -> tuple[Tensor, Tensor]:
        """In float32. A factor is the same for every share of its row."""
        scales = to_device(source.scales).float()
        factors = 1.0 if source.factors is None else to_device(source.factors)
        is_sound = (scales * factors).isfinite()
        if not (is_sound & (scales >= 0) if self.code == "fp4" else is_sound).all():
            raise ValueError("one of its scales is negative or not finite")
        if not source.group:
            return torch.ones_like(scales), scales * factors
        # A float16 must hold the largest scale times any value, and for FP4 that times 2^14.
        _, exponents = torch.frexp(scales.abs().amax(dim=1, keepdim=True).clamp(min=2.0**-100))
        powers = ((exponents + 127 - (2 if self.code == "fp4" else 7)) << 23).view(torch.float32)
        return scales / powers, powers * factors

    def _randomize(self, weight: Packed, generator: torch.Generator, largest: float) -> None:
        """Scales, zeros and factors all vary."""
        weight.codes.random_(-(2**15), 2**15, generator=generator)
        if self.code == "fp8":  # neither format's NaN
            weight.codes.bitwise_and_(~0x0101).bitwise_or_(0x1010)
        if self.code == "fp4":
            weight.scales.random_(26 * 8, 29 * 8, generator=generator)
            weight.scales.bitwise_and_(0xFF if self.group == 16 else 0xF8)
        else:
            weight.scales.uniform_(0.2, 1, generator=generator)
        zeros = weight.scales[..., 1] if self.held_group == BLOCK else weight.zeros
        if zeros is not None:
            middle, spread = middle_of(self.code), 3 * self.asymmetric
            zeros.random_(middle - spread, middle + spread + 1, generator=generator)
        factor = largest / _LARGEST_VALUE[self.code] / (1.5 if self.asymmetric else 1)
        weight.factors.uniform_(factor / 2, factor, generator=generator)


def _by_row(of_blocks: Tensor) -> Tensor:
    """[..., rows, groups, 1]"""
    return of_blocks.transpose(-2, -3).flatten(-2).unsqueeze(-1)
