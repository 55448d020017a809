"""Row padding, which spreads a weight's rows over the memory channels or caches of an AMD card."""

from typing import NamedTuple

import torch
from torch import Tensor


class Padding(NamedTuple):
    clashing_pitch: int  # bytes. Rows of a multiple of this
    extra: int  # get so many more.


OVER_CHANNELS, OVER_CACHE_SETS = Padding(512, 256), Padding(2048, 128)


def empty_weight(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    *,
    padded: bool,
    padding: Padding = OVER_CHANNELS,
) -> Tensor:
    """Only the stride changes. `contiguous` and `clone` would undo it."""
    *rows, columns = shape
    clashes = padded and columns * dtype.itemsize % padding.clashing_pitch == 0
    pitch = columns + (padding.extra // dtype.itemsize if clashes else 0)
    return torch.empty(*rows, pitch, dtype=dtype, device=device)[..., :columns]
