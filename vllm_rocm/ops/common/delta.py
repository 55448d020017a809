"""What the operations of the gated delta rule share."""

from dataclasses import dataclass

from vllm_rocm.kernels.states import DeltaShape
from vllm_rocm.ops.common.operation import Operation


@dataclass(frozen=True)
class DeltaOperation(Operation):
    shape: DeltaShape

    REFERENCE_WAITS = True
