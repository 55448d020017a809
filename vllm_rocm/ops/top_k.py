"""The positions of each row's highest scores. Scores are given, so no rounding can tip a tie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import TRITON, RowRange, Site

_MOST_SCORES = 40 * 2**20  # at once: 256 rows of DeepSeek's longest
_MOST_SORTED, _MOST_K = 2**22, 2048


@dataclass(frozen=True)
class TopK(Operation):
    k: int
    width: int  # of the longest row, in whole sixteens

    NAME = "top_k"
    REFERENCE_WAITS = EXACT = True
    CHANGES = (0, 2)

    @staticmethod
    def reference(scores: Tensor, lens: Tensor, out: Tensor) -> None:
        """Fills int32 [rows, k] with ascending positions, and then -1. Of equal scores the first
        wins, and NaN is highest. A row no longer than k needs none.

        `scores` is float32 [2, rows, sixteens]. They are in its first half, and both may be spoilt.
        """
        at, k = torch.arange(int(lens.max()), device=out.device), out.shape[1]
        out.fill_(-1)
        for first in range(0, len(out), step := max(1, _MOST_SORTED // len(at))):
            rows = slice(first, first + step)
            own, is_real = scores[0, rows, : len(at)], at < lens[rows, None]
            # A GPU's sort may tell the signs of zeros and of NaN apart.
            own = (own + 0.0).where(~own.isnan(), math.nan).where(is_real, -math.inf)
            best = own.argsort(dim=1, descending=True, stable=True)[:, :k].sort().values
            out[rows, : len(at)] = best.where(is_real[:, :k], -1)

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        return [arguments[2].float()]

    def room(self, tokens: int) -> int:
        """The scores that a step holds at once, whatever its contexts."""
        return min(tokens * self.width, max(_MOST_SCORES, self.width))

    def scratch_bytes(self, tokens: int) -> int:
        return 4 * (2 * self.room(tokens) + tokens * self.k)

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        fits = self.k <= _MOST_K and setup.runs_triton("float32")
        return [Rival(TRITON, fits, setup.env.triton_indexer)]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.top_k import top_k

        return partial(top_k, wave_width=setup.device.wave_width)

    def arguments(self, inputs: Inputs, lens: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        generator = torch.Generator(inputs.device).manual_seed(0)
        size = 2, len(lens), -(-max(lens) // 16) * 16
        scores = torch.randn(size, generator=generator, device=inputs.device, dtype=torch.float32)
        out = scores.new_full((len(lens), self.k), -2, dtype=torch.int32)
        return scores, out.new_tensor(lens), out

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        k, longest = self.k, min(self.width, 70 * self.k + 3)

        def outputs(kernel: Kernel) -> list[Tensor]:
            lens = [longest, 9 * k + 1, 3 * k, 2 * k, 8 * k, k + 1, k, 1]
            scores, *rest = self.arguments(inputs, lens)
            odd = scores.new_tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, -1.0])
            scores[0, 1].round_()
            scores[0, 2] = odd[scores[0, 2].mul(99).long() % len(odd)]
            scores[0, 3] = odd[scores[0, 3].mul(99).long() % 4 + 3]
            kernel(scores, *rest)
            return [rest[1].float()]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            arguments = self.arguments(inputs, [8 * k] * 32)  # one round, which spoils no score
            return [partial(kernel, *arguments)], arguments[0][0].nbytes

        return Probe(outputs, timed, 0.0)
