"""The inner loop of a GEMM with a packed weight. kernels/encodings/packed.py describes the layout.

Weights are scaled as they are widened, so the cost does not grow with the tokens. A field of every
int16 of a slab makes one step, and so no number has to move between lanes.
"""

import triton
import triton.language as tl

from vllm_rocm.kernels.encodings import packed
from vllm_rocm.kernels.triton.fp8 import widened_once
from vllm_rocm.kernels.triton.target import is_lean

_BLOCK, _STEP = tl.constexpr(packed.BLOCK), tl.constexpr(packed.STEP)
# Rounding to bfloat16 takes several instructions on most AMD cards. This factor adds 0.35 to 0.71
# of the last bit, after which cutting rounds nearly as well, and leaves an exact number alone.
_BEFORE_CUTTING = tl.constexpr(1 + 2**-8.5)


@triton.jit
def packed_product(
    x_rows: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,  # one integer for all the scales of a block's row, like the next
    zeros_ptr: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    n: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """float32 [outputs, tokens], still without the rows' factors."""
    slabs: tl.constexpr = 1 if FORM.code == "int4" or FORM.code == "fp4" else 2
    per_slab: tl.constexpr = _BLOCK // _STEP // slabs
    dtype: tl.constexpr = x_rows.dtype.element_ty
    column = tl.arange(0, _STEP)
    out = tl.zeros([row.shape[0], x_rows.shape[0]], tl.float32)
    for block in tl.range(start // _BLOCK, tl.cdiv(end, _BLOCK), num_stages=FORM.stages):
        scales, zeros = tl.load(scales_ptr + block * n + row)[:, None], None
        if zeros_ptr is not None:
            zeros = tl.load(zeros_ptr + block * n + row)[:, None]
        for slab in tl.static_range(slabs):
            plane = codes_ptr + (block * slabs + slab) * n * _STEP
            at = plane + (row[:, None] * _STEP + column[None, :])
            codes = tl.load(at, cache_modifier=".cg" if FORM.streams else "")
            for field in tl.static_range(per_slab):
                step = slab * per_slab + field
                k = block * _BLOCK + step * _STEP + column[:, None]
                x = (
                    tl.load(x_rows[None, :] + k, k < end, 0.0)
                    if FORM.ragged
                    else tl.load(x_rows[None, :] + k)
                )
                weights = _widened(
                    codes, scales, zeros, field, slab * per_slab + field, dtype, FORM
                )
                if is_lean() and FORM.stages == 1:
                    weights = widened_once(weights)
                out = tl.dot(weights, x, out)
    return out * (128.0 if FORM.fnuz else 256.0) if FORM.code == "fp8" else out


@triton.jit
def _widened(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    FIELD: tl.constexpr,
    STEP: tl.constexpr,
    DTYPE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    bits: tl.constexpr = 4 if FORM.code == "int4" or FORM.code == "fp4" else 8
    if FORM.code == "fp4":
        byte = scales >> 8 * STEP * (_STEP // FORM.group)
        if FORM.group < _STEP:
            byte = tl.where(tl.arange(0, _STEP)[None, :] < FORM.group, byte, byte >> 8)
        scale = _half((byte & 0xFF) << 7)
    else:
        scale = _half(scales if FORM.group == _BLOCK else scales >> 16 * STEP)

    if FORM.code == "int4" or FORM.code == "int8":
        if FORM.group == _BLOCK:
            zero = _half(scales >> 16)
        elif zeros is not None:
            zero = (zeros >> 8 * STEP & 0xFF).to(tl.float16)
        else:
            zero = tl.full(scale.shape, 2 ** (bits - 1), tl.float16)
        if bits == 4 and not is_lean():
            wide = _int4_in_pairs(codes, zero, scale, FIELD, DTYPE)
        else:  # the code becomes the last bits of 1024
            lifted = _half(codes >> bits * FIELD & 2**bits - 1 | 0x6400)
            if tl.float16 == DTYPE:
                wide = (lifted - (zero + 1024)) * scale
            else:
                wide = _to_bfloat16(lifted, scale, zero.to(tl.float32) + 1024)
    elif bits == 4 and not is_lean():
        wide = _fp4_in_pairs(codes, scale, FIELD, DTYPE)
    else:  # the bits move below the wider exponent, and the shift repeats the sign
        top = codes << 16 - bits * (FIELD + 1)
        small = _half(top >> 3 & -0x7200 if bits == 4 else top >> 1 & -0x4080)
        wide = small * scale if tl.float16 == DTYPE else _to_bfloat16(small, scale, None)
    return wide


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _to_bfloat16(number: tl.tensor, scale: tl.tensor, offset: tl.tensor) -> tl.tensor:
    factor = scale.to(tl.float32) * _BEFORE_CUTTING
    wide = tl.fma(number.to(tl.float32), factor, 0.0 if offset is None else -offset * factor)
    return wide.to(tl.bfloat16, fp_downcast_rounding="rtz")


# For NVIDIA, Triton would treat each half of a register by itself. See csrc/common/codes.h.


@triton.constexpr_function
def _pair_code(is_fp4: bool, field: int, is_half: bool) -> str:
    """From codes, their scales and, for integers, the negated zeros with their offset."""
    kind, one = ("f16x2", 0x3C003C00) if is_half else ("bf16x2", 0x3F803F80)
    if is_fp4:
        lowest = 9 if is_half else 6
        move = (
            f"shl.b32 a, $1, {lowest - 4 * field}"
            if lowest > 4 * field
            else f"shr.b32 a, $1, {4 * field - lowest}"
        )
        steps = [move, f"and.b32 a, a, {0x70007 << lowest}", f"shl.b32 b, $1, {12 - 4 * field}"]
        steps.append("lop3.b32 a, b, 0x80008000, a, 0xea")
    else:
        lifted = 0x64006400 if is_half else 0x43004300
        steps = [f"shr.b32 a, $1, {4 * field}", f"lop3.b32 a, a, 0xf000f, {lifted}, 0xea"]
        steps += [f"mov.b32 b, {one}", f"fma.rn.{kind} a, a, b, $3"]
    steps += ["mov.b32 b, 0x80008000", f"fma.rn.{kind} $0, a, $2, b"]
    return f"{{ .reg .b32 a, b; {'; '.join(steps)}; }}"


@triton.jit
def _int4_in_pairs(
    codes: tl.tensor, zero: tl.tensor, scale: tl.tensor, FIELD: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    less = (-zero - (1024 if tl.float16 == DTYPE else 128)).to(DTYPE)
    code: tl.constexpr = _pair_code(False, FIELD, tl.float16 == DTYPE)
    inputs = [codes, scale.to(DTYPE), less]
    return tl.inline_asm_elementwise(code, "=r,r,r,r", inputs, DTYPE, is_pure=True, pack=2)


@triton.jit
def _fp4_in_pairs(
    codes: tl.tensor, scale: tl.tensor, FIELD: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    if tl.bfloat16 == DTYPE:  # 2^112 times as large
        scale = ((scale.to(tl.int16, bitcast=True) >> 3) + 0x7000).to(DTYPE, bitcast=True)
    code: tl.constexpr = _pair_code(True, FIELD, tl.float16 == DTYPE)
    return tl.inline_asm_elementwise(code, "=r,r,r", [codes, scale], DTYPE, is_pure=True, pack=2)
