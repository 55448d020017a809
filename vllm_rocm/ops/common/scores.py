"""What the operations that score keys for sparse attention share."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from vllm_rocm.kernels.cases import TOLERANCE, AttentionCase
from vllm_rocm.ops.common.attention import Attention, Lengths, clones_of
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import TRITON, RowRange

_MOST_SIZE = 128


@dataclass(frozen=True, kw_only=True)
class Scores(Attention):
    of_prompts: bool

    REFERENCE_WAITS = True
    MOST_HEADS: ClassVar[int]

    @property
    def variant(self) -> str:
        return "prompts" if self.of_prompts else "decodes"

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        fits = self.heads <= self.MOST_HEADS and 2 * self.cache.head_size <= _MOST_SIZE
        return [Rival(TRITON, fits and setup.runs_triton(self.dtype), setup.env.triton_indexer)]

    @abstractmethod
    def arguments(self, inputs: Inputs, case: AttentionCase, first: int) -> Any:
        """A named tuple, with a `cache` and an `out`."""

    def written_bytes(self, lens: Lengths, new: int) -> int:
        """If there are enough to count beside the cache."""
        return 0

    def probe_of(self, inputs: Inputs, case: AttentionCase) -> Probe:
        def outputs(kernel: Kernel) -> list[Tensor]:
            kernel(*(arguments := self.arguments(inputs, self.spread(inputs, case), 1)))
            return [arguments.out]

        typical = ([32768], 512) if self.of_prompts else (range(32768, 0, -2048), 1)
        # The products of 16-bit numbers are exact, and all else is in float32.
        return Probe(outputs, partial(self.timed, inputs, *typical), TOLERANCE["float32"])

    def timed(self, inputs: Inputs, lens: Lengths, new: int, kernel: Kernel) -> tuple[Calls, int]:
        arguments = self.arguments(inputs, self.case(inputs, lens, [new] * len(lens)), 0)
        caches = clones_of(arguments.cache, 16)
        calls: Calls = [partial(kernel, *arguments._replace(cache=each)) for each in caches]
        return calls, arguments.cache.nbytes + self.written_bytes(lens, new)
