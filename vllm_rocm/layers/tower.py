"""transformers' modules for images, on the engine's weights. Every rank holds them whole."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.kernels.arguments import Angles, RopeParams
from vllm_rocm.kernels.transfer import upload
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.vision import Arrays, Rotate, Vision
from vllm_rocm.ops.rope_and_cache import RopeAndCache

# Not cuDNN's, which compiles anew for each size of image.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Tower:
    def __init__(self, ctx: LayerContext, vision: Vision) -> None:
        from transformers.initialization import no_init_weights

        self.vision, self._device = vision, ctx.device
        self.dtype: torch.dtype = getattr(torch, ctx.shape.dtype)
        vision.config._attn_implementation = "sdpa"  # noqa: SLF001
        # Not on the meta device, since some buffers are computed. Weights take no memory untouched.
        with torch.device("cpu"), no_init_weights():
            parts = torch.nn.ModuleDict(vision.parts()).eval().requires_grad_(False)
        weights = {
            name: ctx.replicated(name, *(blank.shape or [1])).view(blank.shape)
            for name, blank in parts.state_dict().items()
        }
        parts.load_state_dict(weights, assign=True)
        self.parts = parts.to(ctx.device)
        vision.speed_up(parts, cache(partial(_rotation, ctx)))

    def __call__(self, images: list[Arrays]) -> Tensor:
        """Their features, end to end."""
        tensors = {}
        for name in images[0]:
            is_on_host = name in self.vision.ON_HOST
            move = torch.from_numpy if is_on_host else partial(upload, device=self._device)
            tensors[name] = torch.cat([move(pixels[name]) for pixels in images])
        with sdpa_kernel(_ATTENTION):
            return self.vision.encode(self.parts, tensors, self.dtype)


def _rotation(ctx: LayerContext, heads: int, size: int) -> Rotate:
    need = CacheNeed(1, size, ctx.shape.dtype, ctx.block_size)
    kernel = ctx.kernel(RopeAndCache(ctx.shape.dtype, heads, need, writes=False))
    params = RopeParams(None, False, (1.0, 1.0))

    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
        angles = Angles(*(each[:, : size // 2].float().contiguous() for each in (cos, sin)))
        kernel(x, angles, None, x.new_empty(len(x), dtype=torch.int64), params)

    return rotate
