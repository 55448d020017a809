"""Row padding, which spreads a weight's rows over the memory channels of an AMD card."""

import torch
from torch import Tensor

_CLASHING_PITCH, _PADDING = 512, 256  # bytes


def empty_weight(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *, padded: bool
) -> Tensor:
    """Only the stride changes. `contiguous` and `clone` would undo it."""
    *rows, columns = shape
    clashes = padded and columns * dtype.itemsize % _CLASHING_PITCH == 0
    pitch = columns + (_PADDING // dtype.itemsize if clashes else 0)
    return torch.empty(*rows, pitch, dtype=dtype, device=device)[..., :columns]
