"""A GEMM with a packed weight. Its input keeps the model's type."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from vllm_rocm.config import DTYPE_BYTES
from vllm_rocm.kernels.encodings.base import Encoding
from vllm_rocm.kernels.encodings.packed import Grouped
from vllm_rocm.kernels.native import packed
from vllm_rocm.ops.common.gemm import Gemm
from vllm_rocm.ops.common.probe import Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import (
    MATRIX,
    STREAM,
    TRITON,
    WIDENED,
    RowRange,
    Site,
    ranges_ending_at,
)


def runs_natively(encoding: Encoding, inputs: int, setup: Setup) -> bool:
    has_type = setup.device.has_bfloat16 or encoding.dtype == "float16"
    is_packed = isinstance(encoding, Grouped) and inputs % 8 == 0
    return is_packed and has_type and setup.runs_native(encoding.dtype)


@dataclass(frozen=True)
class PackedLinear(Gemm):
    encoding: Grouped

    def row_ranges(self) -> list[RowRange]:
        return ranges_ending_at((1, 2, 8, 16, 32, 64, 128, 256, 512, 1024))

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        env, k, most = setup.env, self.weight[1], rows[1] or rows[0]
        native = runs_natively(self.encoding, k, setup)
        has_matrices = setup.device.matrix_instructions is not None
        streams = k <= packed.MOST_STREAMED and most <= (2 if has_matrices else packed.MOST_TOKENS)
        in_triton = setup.runs_triton(self.dtype) and self.encoding.triton_bytes is not None
        widens = most > packed.MOST_TOKENS or not (streams or has_matrices)
        few = [
            Rival(STREAM, native and streams, env.packed_gemm),
            Rival(MATRIX, native and has_matrices and most <= packed.MOST_TOKENS, env.packed_gemm),
        ]
        many = [
            Rival(TRITON, in_triton, env.triton_packed_gemm),
            Rival(WIDENED, native and (widens or not in_triton), env.widened_gemm),
        ]
        return [*few, *(many if rows[1] else reversed(many))]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        if name == TRITON:
            from vllm_rocm.kernels.triton.gemm import linear

            return linear
        if name == WIDENED:
            return partial(packed.widening_linear, library=setup.library())
        entry_point = "packed_stream" if name == STREAM else "packed_matrix"
        return partial(packed.linear, library=setup.library(), entry_point=entry_point)

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        x, fewest = inputs.random(site.typical_rows, self.weight[1], seed=1), site.rows[0]
        small = x[: fewest + 15] / 32  # some are subnormal in float16, which a card may flush
        return self.probe_on(inputs, (x[:fewest], small, x), inputs.tolerance)

    def scratch_bytes(self, tokens: int) -> int:
        return min(math.prod(self.weight) * DTYPE_BYTES[self.dtype], packed.WIDENED_BYTES)

    def warm_up_tokens(self, site: Site) -> Sequence[int]:
        """The vendor's library takes its workspace at first use."""
        return [site.rows[0]] if {TRITON, WIDENED} & {*site.rivals} else []
