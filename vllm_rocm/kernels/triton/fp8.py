"""Conversions of FP8 that give the same numbers on every card, and quantized outputs."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.encodings import fp8 as formats
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.encodings.fp8 import Scaled
from vllm_rocm.kernels.tiles import power_of_two
from vllm_rocm.kernels.triton.target import COMPILED, converts_fp8, narrows_fp8

_SMALLEST_PEAK = tl.constexpr(formats.SMALLEST_PEAK)
_COLUMNS = 4096


@triton.jit
def widen(byte: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """An int8 that holds an e4m3fn, times a scale below 256, in float32."""
    moved = (byte.to(tl.int32) << 20) & -0x78100000  # the sign, and 7 bits below a wider exponent
    return moved.to(tl.float32, bitcast=True) * (scale * 2.0**120)


@triton.jit
def unscaled(byte: tl.tensor, dtype: tl.constexpr, FNUZ: tl.constexpr) -> tl.tensor:
    """The FP8 number in an int8, exactly. NaN becomes a number, unless `converts_fp8`."""
    if converts_fp8(FNUZ):  # to anything but float32, Triton 3.6 does not use gfx950's instruction
        number = byte.to(tl.float8e4b8 if FNUZ else tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        number = widen(byte, 0.5 if FNUZ else 1.0)
    # There is nothing to round, and cutting takes fewer instructions.
    if dtype != tl.float32:
        number = number.to(dtype, fp_downcast_rounding="rtz")
    return number


@triton.jit
def widened_once(x: tl.tensor) -> tl.tensor:
    """`x`, behind a statement of no instructions, which keeps its widening beside its load.

    Triton would move that past the LDS, and repeat it in every lane that multiplies the number.
    A loop that holds it must have one stage, or Triton 3.6 fails to compile it.
    """
    if COMPILED:
        per_register: tl.constexpr = 32 // x.dtype.primitive_bitwidth
        x = tl.inline_asm_elementwise("", "=v,0", [x], x.dtype, is_pure=False, pack=per_register)
    return x


@triton.jit
def in_range(x: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """NaN is not."""
    return tl.abs(x) <= (240.0 if FNUZ else 448.0)


@triton.jit
def narrow(x: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """float32 to the int8 that holds the nearest FP8, ties to even."""
    bias: tl.constexpr = 8 if FNUZ else 7
    most: tl.constexpr = 240.0 if FNUZ else 448.0
    if narrows_fp8(FNUZ):
        byte = tl.clamp(x, -most, most).to(tl.float8e4b8 if FNUZ else tl.float8e4nv)
        byte = byte.to(tl.int8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), most)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - bias) << 3)
        # Adding a number whose last bit is the smallest FP8 rounds to a multiple of that.
        subnormal = (size + 2.0 ** (21 - bias)).to(tl.int32, bitcast=True) & 0xF
        byte = tl.where(size < 2.0 ** (1 - bias), subnormal, normal)
        byte = tl.where((x < 0) & (byte != 0), byte | 0x80, byte)  # minus zero is fnuz's NaN
    return tl.where(x == x, byte, -0x80 if FNUZ else 0x7F).to(tl.int8)


@triton.jit
def store_row(
    y: tl.tensor,  # float32 [columns from `first` on], zero past SIZE
    token: tl.tensor,
    first: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,  # None: not quantized
    scales_stride: tl.tensor,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    FNUZ: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    if scales_ptr is None:
        out = y.to(out_ptr.dtype.element_ty)
    else:
        groups = tl.reshape(y, [y.shape[0] // GROUP, GROUP])
        peak = tl.maximum(tl.max(tl.abs(groups), 1), _SMALLEST_PEAK)
        scale = tl.div_rn(peak, 240.0 if FNUZ else 448.0)
        if POWER_OF_TWO:
            rounded = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
            scale = rounded.to(tl.float32, bitcast=True)
        group = first // GROUP + tl.arange(0, y.shape[0] // GROUP)
        tl.store(scales_ptr + group * scales_stride + token, scale, mask=group * GROUP < SIZE)
        out = tl.reshape(narrow(groups * (1 / scale)[:, None], FNUZ), [y.shape[0]])
    column = first + tl.arange(0, y.shape[0])
    tl.store(out_ptr + token * SIZE + column, out, mask=column < SIZE)


def row_output(
    x: Tensor, size: int, fp8: Fp8Config | None, *, whole_rows: bool = False
) -> tuple[Matrix, int, dict[str, Any]]:
    """For a kernel that ends in `store_row`: its result, its programs, and its last arguments."""
    whole = power_of_two(size)
    block = whole if whole_rows or (fp8 and not fp8.blockwise) else min(whole, _COLUMNS)
    out = formats.empty_activations(x, size, fp8) if fp8 else x.new_empty(len(x), size)
    arguments = {
        "out_ptr": formats.as_bytes(out.values) if isinstance(out, Scaled) else out,
        "scales_ptr": out.scales if isinstance(out, Scaled) else None,
        "scales_stride": out.scales.stride(1) if isinstance(out, Scaled) else 0,
        "SIZE": size,
        "BLOCK": block,
        "GROUP": min(block, formats.BLOCK) if fp8 and fp8.blockwise else block,
        "FNUZ": fp8 is not None and formats.dtype_of(fp8) == formats.FNUZ,
        "POWER_OF_TWO": fp8 is not None and fp8.power_of_two,
        "num_warps": min(max(block // 512, 1), 16),
    }
    return out, len(x) * -(-size // block), arguments
