"""The inner loop of a GEMM with a packed weight. kernels/encodings/packed.py describes the layout.

Weights are scaled as they are widened, so the cost does not grow with the tokens. A field of every
int16 of a slab makes one step, and so no number has to move between lanes.
"""

import triton
import triton.language as tl

from vllm_rocm.kernels.encodings import packed
from vllm_rocm.kernels.triton.fp8 import widened_once
from vllm_rocm.kernels.triton.target import converts_fp4, finished, is_lean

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
    dtype: tl.constexpr = x_rows.dtype.element_ty
    in_slab = row[:, None] * _STEP + tl.arange(0, _STEP)[None, :]
    out = tl.zeros([row.shape[0], x_rows.shape[0]], tl.float32)
    cache: tl.constexpr = ".cg" if FORM.streams else ""
    for block in tl.range(start // _BLOCK, tl.cdiv(end, _BLOCK), num_stages=FORM.stages):
        scales, zeros = tl.load(scales_ptr + block * n + row)[:, None], None
        if zeros_ptr is not None:
            zeros = tl.load(zeros_ptr + block * n + row)[:, None]
        slab = codes_ptr + block * (FORM.bits // 4) * n * _STEP
        first = tl.load(slab + in_slab, cache_modifier=cache)
        last = (
            first if FORM.bits == 4 else tl.load(slab + n * _STEP + in_slab, cache_modifier=cache)
        )
        for step in tl.static_range(0, _BLOCK // _STEP, 1 if is_lean() else 2):
            codes = first if step < 2 else last
            weights = _step(codes, scales, zeros, step, dtype, FORM)
            if not is_lean():  # longer products pay there, and joining only renames registers
                both = tl.join(weights, _step(codes, scales, zeros, step + 1, dtype, FORM))
                weights = tl.permute(both, (0, 2, 1)).reshape([row.shape[0], 2 * _STEP])
            elif FORM.stages == 1:
                weights = widened_once(weights)
            column, k = tl.arange(0, weights.shape[1])[:, None], block * _BLOCK + step * _STEP
            at = x_rows[None, :] + column + k
            x = tl.load(at, column < end - k, 0.0) if FORM.ragged else tl.load(at)
            out = tl.dot(weights, x, out)
        out = finished(out)
    return out * _unit(FORM.is_integer, FORM.bits, FORM.fnuz, tl.float16 == dtype, is_lean())


@triton.constexpr_function
def _unit(is_integer: bool, bits: int, fnuz: bool, is_half: bool, lean: bool) -> float:
    """By how much `_step` is too small."""
    if is_integer:
        return 1.0 if is_half or (bits == 4 and not lean) else 2.0**29
    return 1.0 if bits == 4 else 128.0 if fnuz else 256.0


@triton.jit
def _step(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    STEP: tl.constexpr,
    DTYPE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """[outputs, 32]"""
    lowest: tl.constexpr = STEP * FORM.bits % 16
    if FORM.is_integer or FORM.bits == 8:
        scale = _half(scales if FORM.group == _BLOCK else scales >> 16 * STEP)
    else:
        byte = scales >> 8 * STEP * (_STEP // FORM.group)
        if FORM.group < _STEP:
            byte = tl.where(tl.arange(0, _STEP)[None, :] < FORM.group, byte, byte >> 8)
        scale = _half((byte & 0xFF) << 7)

    if FORM.is_integer:
        if FORM.group == _BLOCK:
            zero = _half(scales >> 16)
        elif zeros is not None:
            zero = (zeros >> 8 * STEP & 0xFF).to(tl.float16)
        else:
            zero = tl.full(scale.shape, 2 ** (FORM.bits - 1), tl.float16)
        if FORM.bits == 4 and not is_lean():
            wide = _int4_in_pairs(codes, zero, scale, STEP, DTYPE)
        elif tl.float16 == DTYPE and FORM.bits == 8:  # the code becomes the last bits of 1024
            wide = (_half(codes >> lowest & 0xFF | 0x6400) - (zero + 1024)) * scale
        elif tl.float16 == DTYPE:  # or of 64, if it is the upper half of a byte
            zero += 1024 >> lowest % 8
            # As a constant, it would cost CDNA an instruction for each pair.
            exponent = zero.to(tl.int16, bitcast=True) & 0x7C00
            wide = (_half(codes >> lowest // 8 * 8 & 15 << lowest % 8 | exponent) - zero) * scale
        else:  # where it lies, it is a float32 of code * 2^(lowest - 149)
            field = _unsigned(codes) & 2**FORM.bits - 1 << lowest
            factor, gain = scale.to(tl.float32), _BEFORE_CUTTING * 2.0 ** (120 - lowest)
            # AMD's fused instruction also widens the scale.
            factor = tl.fma(factor, gain, 0.0) if is_lean() else factor * gain
            less = -factor * (zero.to(tl.int32) << lowest).to(tl.float32, bitcast=True)
            wide = _cut(tl.fma(field.to(tl.float32, bitcast=True), factor, less))
    elif FORM.bits == 4 and not is_lean():
        wide = _fp4_in_pairs(codes, scale, STEP, DTYPE)
    elif FORM.bits == 4 and FORM.group == _STEP and converts_fp4():
        wide = _converted(codes, byte, STEP, DTYPE)
    else:  # the bits move below the wider exponent, and the shift repeats the sign
        top = codes << 16 - FORM.bits - lowest
        small = _half(top >> 3 & -0x7200 if FORM.bits == 4 else top >> 1 & -0x4080)
        if tl.float16 == DTYPE:
            wide = small * scale
        elif is_lean() and FORM.stages == 1:
            # Fenced in, the shifts take pairs, and one instruction widens and multiplies.
            exact = tl.fma(widened_once(small).to(tl.float32), scale.to(tl.float32), 0.0)
            wide = _cut(widened_once(exact))
        else:  # the product is exact
            wide = _cut(tl.fma(small.to(tl.float32), scale.to(tl.float32), 0.0))
    return wide


@triton.jit
def _unsigned(codes: tl.tensor) -> tl.tensor:
    """uint32, with any upper bits. From whole registers, AMD's cards mask out a field at once."""
    wide = codes.to(tl.uint16, bitcast=True).to(tl.uint32)
    if is_lean():
        low, high = wide.reshape(codes.shape[0], _STEP // 2, 2).split()
        words = low | high << 16
        wide = tl.interleave(words, words >> 16)
    return wide


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _cut(wide: tl.tensor) -> tl.tensor:
    return wide.to(tl.bfloat16, fp_downcast_rounding="rtz")


@triton.constexpr_function
def _conversion(byte: int, is_half: bool) -> str:
    """For that byte of both halves of a register."""
    name = f"v_cvt_scalef32_pk_{'f16' if is_half else 'bf16'}_fp4"
    return "\n".join(f"{name} ${half}, $2, $3 op_sel:[{byte},{half},0]" for half in (0, 1))


@triton.jit
def _converted(
    codes: tl.tensor, byte: tl.tensor, FIELD: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The instruction widens both fields of a byte, and takes a power of two as their scale."""
    scale = ((byte & 0xFF) << 20) + (127 - 15 - 14 << 23)
    code: tl.constexpr = _conversion(FIELD // 2, tl.float16 == DTYPE)
    both = tl.inline_asm_elementwise(code, "=&v,=&v,v,v,v", [codes, scale], tl.int32, True, pack=2)
    return (both >> FIELD % 2 * 16).to(tl.int16).to(DTYPE, bitcast=True)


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
    return tl.inline_asm_elementwise(code, "=r,r,r,r", inputs, less.dtype, is_pure=True, pack=2)


@triton.jit
def _fp4_in_pairs(
    codes: tl.tensor, scale: tl.tensor, FIELD: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    if tl.bfloat16 == DTYPE:  # 2^112 times as large
        scale = ((scale.to(tl.int16, bitcast=True) >> 3) + 0x7000).to(DTYPE, bitcast=True)
    code: tl.constexpr = _pair_code(True, FIELD, tl.float16 == DTYPE)
    return tl.inline_asm_elementwise(code, "=r,r,r", [codes, scale], scale.dtype, True, pack=2)
