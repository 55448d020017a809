"""transformers' modules for images, on the engine's weights. Every rank holds them whole."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vllm_rocm.kernels.transfer import upload
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.vision import Arrays, Vision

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

    def __call__(self, pixels: Arrays) -> Tensor:
        on_host = self.vision.ON_HOST
        tensors = {
            name: torch.from_numpy(array) if name in on_host else upload(array, self._device)
            for name, array in pixels.items()
        }
        with sdpa_kernel(_ATTENTION):
            return self.vision.encode(self.parts, tensors, self.dtype)
