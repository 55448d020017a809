"""What a kernel is being compiled for. The interpreter takes the branches of AMD's cards."""

import triton
import triton.language as tl

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.constexpr_function
def is_lean() -> bool:
    """Whether to save vector instructions, of which AMD's cards can issue few for each byte."""
    return not (COMPILED and tl.target_info.is_cuda())


@triton.constexpr_function
def is_rdna3() -> bool:
    return not COMPILED or str(tl.target_info.current_target().arch).startswith("gfx11")


@triton.constexpr_function
def converts_fp8(fnuz: bool) -> bool:
    """Whether Triton casts that format with an instruction. It does not use gfx12's."""
    has_it = tl.target_info.is_hip_cdna3 if fnuz else tl.target_info.is_hip_cdna4
    return bool(COMPILED and has_it())


@triton.constexpr_function
def narrows_fp8(fnuz: bool) -> bool:
    """The same, for the cast from float32."""
    on_nvidia = COMPILED and not fnuz and tl.target_info.cuda_capability_geq(8, 9)
    return bool(on_nvidia or converts_fp8(fnuz))


@triton.constexpr_function
def converts_fp4() -> bool:
    return bool(COMPILED and tl.target_info.is_hip_cdna4())


@triton.constexpr_function
def flushes_halves() -> bool:
    """Whether matrix instructions take a float16 below 2^-14 for zero."""
    return not COMPILED or tl.target_info.current_target().arch == "gfx90a"


@triton.jit
def finished(sums: tl.tensor) -> tl.tensor:
    """A product of widened weights, behind a statement of no instructions, which waits for it.

    On Hopper, Triton would let the loop's next turn widen into the registers that the matrix
    cores are still reading, which now and then gives wrong sums (triton-lang/triton#9433).
    """
    if not is_lean():
        sums = tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, is_pure=False, pack=1)
    return sums
