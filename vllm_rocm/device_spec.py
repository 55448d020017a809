"""A device as plain data, so that dispatch can be asked about a card that is not there."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DeviceSpec:
    platform: Literal["rocm", "cuda", "cpu"]
    name: str
    arch: str  # gfx942, sm_90, x86_64
    memory_bytes: int = 0
    compute_units: int = 1
    chiplets: int = 1  # XCDs. Each has its own L2, and workgroups go to them in turn.
    wave_width: int = 1
    lds_bytes: int = 0  # shared memory that one workgroup may take
    matrix_instructions: Literal["mfma", "wmma", "mma"] | None = None
    doubles_operands: bool = False  # both halves of a wave hold them, which takes registers
    fp8_format: Literal["e4m3fn", "e4m3fnuz"] | None = None
    scaled_mm: tuple[str, ...] = ()  # the scales that torch's FP8 GEMM takes: channel, block
    has_bfloat16: bool = True
    runs_native: bool = False
    runs_triton: bool = False
    runs_fused_attention: bool = False  # the flash kernel in torch
    runs_onednn: bool = False
    times_both_blas: bool = False  # either of the vendor's two GEMM libraries may be the faster
    launches_early: bool = False  # a kernel can start before the last one has ended
    shares_host_memory: bool = False  # an integrated GPU, whose allocations the host loses

    @property
    def is_gpu(self) -> bool:
        return self.platform != "cpu"

    @property
    def stored_fp8(self) -> str:
        """Without FP8 arithmetic, the format of the checkpoints."""
        return self.fp8_format or "e4m3fn"

    @property
    def torch_device(self) -> str:
        """ROCm's torch calls its device `cuda` too."""
        return "cuda" if self.is_gpu else "cpu"
