"""Applies the accepted rows of a drafting step to the states of all layers."""

from dataclasses import dataclass

from torch import Tensor

from vllm_rocm.kernels.states import DeltaShape, StateBatch
from vllm_rocm.ops.common.delta import DeltaOperation
from vllm_rocm.ops.common.torch_delta import LayerState, update


@dataclass(frozen=True)
class DeltaKeep(DeltaOperation):
    NAME = "delta_keep"

    @staticmethod
    def reference(shape: DeltaShape, layers: int, accepted: Tensor, batch: StateBatch) -> None:
        """`accepted` is int32, and counts the drafts to keep of each leading sequence."""
        for index, count in enumerate(accepted.tolist()):
            row = index * (shape.drafts + 1)
            for layer in range(layers):
                state = LayerState(batch, row, shape, layer * shape.need.rows)
                for at in range(count + 1):
                    decays, keys, corrections = state.notes[:, at].unbind(1)
                    keys, corrections = (
                        keys[:, : shape.key_size],
                        corrections[:, : shape.value_size],
                    )
                    update(state.matrices, decays[:, 0], keys, corrections)
                state.write(row)
