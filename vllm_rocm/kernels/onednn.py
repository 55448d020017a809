"""GEMM through oneDNN, on weights in its own layout. For a few tokens, that is twice as fast."""

import torch
from torch import Tensor

_TYPICAL_TOKENS = 32


def pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKENS)  # noqa: SLF001
    return packed


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The weight may be packed or not."""
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # noqa: SLF001
    return out
