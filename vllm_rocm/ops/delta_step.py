"""A decoding step of the gated delta rule: the convolution, the update and the gated norm."""

from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from vllm_rocm.kernels.states import DeltaParams, Piece, StateBatch
from vllm_rocm.ops.common.delta import DeltaOperation
from vllm_rocm.ops.common.torch_delta import walk


@dataclass(frozen=True)
class DeltaStep(DeltaOperation):
    NAME = "delta_step"

    @staticmethod
    def reference(
        x: Tensor, ba: Tensor, batch: StateBatch, params: DeltaParams, out: Tensor
    ) -> None:
        """Fills the rows of the decodes in `out`, and moves their states on.

        x is [tokens, queries, keys, values and gates], and ba [tokens, strengths and time steps],
        both as the projections give them. A sequence with drafts only gets notes, for `DeltaKeep`.
        """
        offsets = batch.offsets.tolist()
        firsts = [row for row, offset in enumerate([*offsets, 0]) if not offset]
        for row, end in pairwise(firsts):
            walk(x, ba, batch, params, out, [Piece(row, end, row)], drafting=end > row + 1)
