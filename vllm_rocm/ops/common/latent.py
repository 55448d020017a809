"""What the operations of latent attention share."""

import math
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.decode_split import parts_to_fill
from vllm_rocm.kernels.latents import LatentShape, head_groups
from vllm_rocm.kernels.tiles import Tiles, has_hoppers_lds, padded, searched_tiles
from vllm_rocm.ops.common.attention import Attention
from vllm_rocm.ops.common.probe import Inputs
from vllm_rocm.ops.common.setup import Setup

_MOST_RANK, _MOST_HEAD_SIZE = 512, 256


@dataclass(frozen=True, kw_only=True)
class LatentOperation(Attention):
    shape: LatentShape

    def suits_triton(self, setup: Setup) -> bool:
        shape = self.shape
        widest = max(shape.nope_size + shape.rope_size, padded(shape.value_size))
        fits = shape.rank <= _MOST_RANK and widest <= _MOST_HEAD_SIZE
        return fits and setup.runs_triton(self.dtype)

    def target_parts(self, inputs: Inputs) -> int:
        return parts_to_fill(inputs.spec, head_groups(self.heads))

    @property
    def scale(self) -> float:
        """For probes, whose queries and cache are all of one size."""
        return float((self.shape.rank + self.shape.rope_size) ** -0.5)


def latent_tiles(use: Attention, device: DeviceSpec, *, search: bool) -> list[Tiles]:
    """For the kernels in which single tokens read latents."""
    heads, is_scaled = min(padded(use.heads), 32), use.cache.is_scaled
    if use.dtype == "float32":
        return [Tiles(16, 16, warps=8, stages=1)]
    if device.wave_width == 64:  # widening wants few lanes for each head
        tiles = partial(Tiles, heads, stages=1, matrix_size=16, waves=2)
        small, large = tiles(32, warps=4), tiles(64, warps=8)
        if heads == 16:
            spills = is_scaled or not device.fp8_format  # the large one, on an MI250 too
            shapes = [small, large] if spills else [large, small]
        else:
            shapes = [large, small] if is_scaled else [tiles(32, warps=8)]
        shapes.append(replace(small, score_dims=64))
    elif device.matrix_instructions == "wmma":  # whole queries would spill
        small, large = (Tiles(16, keys, 8, stages=1, score_dims=64) for keys in (32, 64))
        shapes = [large, small] if is_scaled else [small, large]
        if device.doubles_operands:  # longer runs save instructions, but take every register
            shapes = [replace(small, score_dims=d) for d in ((64, 32) if is_scaled else (32, 64))]
        if heads > 16:  # more keys would spill
            keys = 16 if device.doubles_operands else 32
            shapes = [replace(small, queries=heads, keys=keys), shapes[0]]
    elif has_hoppers_lds(device):  # 16 keys have faulted an H100
        shapes = [Tiles(heads, 64, warps=4, stages=3)]
    else:
        shapes = [Tiles(16, 32, warps=8, stages=3 if device.matrix_instructions else 1)]
    others = searched_tiles(device, [(heads, 4), (heads, 8)])
    if device.platform == "rocm":  # more stages or keys would spill
        others = [replace(shapes[0], keys=k, warps=w) for k in (32, 64) for w in (4, 8)]
    return shapes + (others if search else [])


def attend_latents(
    query: Tensor,
    turned: Tensor,
    latents: Tensor,
    keys: Tensor,
    scale: float,
    visible: Tensor | None = None,
) -> Tensor:
    """[tokens, heads, rank] in float32. `visible` is [tokens, keys]."""
    scores = (query.float() @ latents.T + turned.float() @ keys.T) * scale
    if visible is not None:
        scores.masked_fill_(~visible[:, None], -math.inf)
    return scores.softmax(-1) @ latents
