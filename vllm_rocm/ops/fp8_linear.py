"""A GEMM with an FP8 weight. Its input is FP8 too, or else the weight is widened on its way."""

from dataclasses import dataclass
from functools import partial

from vllm_rocm.kernels import scaled_mm
from vllm_rocm.kernels.cases import TOLERANCE
from vllm_rocm.kernels.encodings.fp8 import BLOCK, Fp8
from vllm_rocm.kernels.native import skinny_fp8
from vllm_rocm.ops.common.gemm import Gemm
from vllm_rocm.ops.common.probe import Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import (
    MATRIX,
    SCALED_MM,
    STREAM,
    TRITON,
    RowRange,
    Site,
    ranges_ending_at,
)
from vllm_rocm.ops.quantize import quantized


@dataclass(frozen=True)
class Fp8Linear(Gemm):
    encoding: Fp8

    @property
    def tolerance(self) -> float:
        """Matrix cores add FP8 products with fewer bits than float32 has."""
        return max(TOLERANCE[self.dtype], TOLERANCE["float16"] if self.encoding.input_form else 0)

    def row_ranges(self) -> list[RowRange]:
        return ranges_ending_at((1, 4, 16, 32, 64, 128, 256, 512, 1024))

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        env, dtype, multiplies = setup.env, self.dtype, setup.multiplies(self.encoding.input_form)
        skinny = setup.runs_native(dtype) and 0 < rows[1] <= 16 and self.weight[1] % 16 == 0
        on_matrix_cores = skinny and setup.runs_native_matrices(dtype) and multiplies
        return [
            Rival(STREAM, skinny and rows[1] == 1, env.skinny_gemm),
            Rival(MATRIX, on_matrix_cores, env.skinny_gemm),
            Rival(TRITON, setup.runs_triton(dtype) and multiplies, env.triton_fp8_gemm),
            Rival(SCALED_MM, self._suits_the_vendor(setup.device.scaled_mm), env.scaled_mm),
        ]

    def _suits_the_vendor(self, scales_taken: tuple[str, ...]) -> bool:
        (n, k), form = self.weight, self.encoding.input_form
        if not (form and self.dtype == "bfloat16"):
            return False
        if not form.blockwise:
            return "channel" in scales_taken and n % 16 == k % 16 == 0
        whole_blocks = self.encoding.block_rows == BLOCK and n % BLOCK == k % (4 * BLOCK) == 0
        return "block" in scales_taken and whole_blocks

    def kernel(self, name: str, setup: Setup) -> Kernel:
        if name == SCALED_MM:
            return scaled_mm.fp8_linear
        if name == TRITON:
            from vllm_rocm.kernels.triton.gemm import linear

            return linear
        entry_point = "skinny_fp8_stream" if name == STREAM else "skinny_fp8_matrix"
        return partial(skinny_fp8.fp8_linear, library=setup.library(), entry_point=entry_point)

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        x, fewest = inputs.random(site.typical_rows, self.weight[1], seed=1), site.rows[0]
        few, more, many = (
            quantized(part, self.encoding.input_form) for part in (x[:fewest], x[: fewest + 15], x)
        )
        return self.probe_on(inputs, (few, more, many), self.tolerance)
