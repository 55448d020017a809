"""The gated delta rule over the tokens of prompts, with its convolution and its gated norm."""

from dataclasses import dataclass

from torch import Tensor

from vllm_rocm.kernels.states import DeltaParams, StateBatch
from vllm_rocm.ops.common.delta import DeltaOperation
from vllm_rocm.ops.common.torch_delta import walk


@dataclass(frozen=True)
class DeltaChunks(DeltaOperation):
    NAME = "delta_chunks"

    @staticmethod
    def reference(
        x: Tensor, ba: Tensor, batch: StateBatch, params: DeltaParams, out: Tensor
    ) -> None:
        """Like `DeltaStep`, for the rows after the decodes. It also writes their snapshots."""
        for pieces in batch.prompts():
            walk(x, ba, batch, params, out, pieces)
