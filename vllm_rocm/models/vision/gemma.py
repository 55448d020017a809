"""Gemma 3 and 4: an image's tokens count as positions of text, but may see each other both ways."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.layers.vision import Options, Processed, Spell, Vision, siglip
from vllm_rocm.weights.checkpoint import Checkpoint

_CROPS = "pan_and_scan_max_num_crops"
_PAN_AND_SCAN = {  # transformers' whole processor puts these over the files' settings
    "do_pan_and_scan": False,
    _CROPS: 4,
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
_SOFT_TOKENS = (70, 140, 280, 560, 1120)


class Gemma3Vision(Vision):
    """An image is squeezed into a square. With pan and scan, so are crops of it."""

    PROCESSOR, OPTIONS = "Gemma3ImageProcessorPil", tuple(_PAN_AND_SCAN)
    JOINS, two_way = True, True

    @staticmethod
    def rearrange(checkpoint: Checkpoint) -> None:
        checkpoint.rename(r"^vision_tower\.vision_model\.", "vision_tower.")

    def mark(self) -> int:
        return int(self.config.boi_token_id)

    def text(self, spell: Spell, tokens: int, grid: tuple[int, int]) -> str:
        each = self.config.mm_tokens_per_image
        square = f"\n\n{_framed(self.config, spell, each)}\n\n"
        if not (crops := " ".join([square] * (tokens // each - 1))):
            return square
        more = "and here are some crops to help you see better"
        return f"Here is the original image {square} {more} {crops}"

    def _panning(self, options: Options) -> dict[str, Any]:
        found = {**_PAN_AND_SCAN, **self.options, **options}
        switch, *integers, ratio = _PAN_AND_SCAN
        checks.boolean(switch, found[switch])
        checks.number(ratio, found[ratio], 0, np.inf)
        return found | {name: checks.integer(name, found[name], 1) for name in integers}

    def most_tokens(self, options: Options) -> int:
        found = self._panning(options)
        return int(self.config.mm_tokens_per_image * (1 + found["do_pan_and_scan"] * found[_CROPS]))

    def largest(self) -> tuple[tuple[int, int], Options]:
        crops = min(self._panning({})[_CROPS], self.context // self.config.mm_tokens_per_image + 1)
        return (256 * crops, 256), _PAN_AND_SCAN | {"do_pan_and_scan": True, _CROPS: crops}

    def processed(self, image: Any, options: Options) -> Processed:
        colours = self.preprocessed(image, **self._panning(options))["pixel_values"]
        tokens = len(colours) * self.config.mm_tokens_per_image
        return Processed({"colours": colours.astype(np.uint8)}, tokens)

    def parts(self) -> dict[str, torch.nn.Module]:
        from transformers import SiglipVisionModel
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        tower = SiglipVisionModel(self.config.vision_config)
        projector = Gemma3MultiModalProjector(self.config)
        return {"vision_tower": tower, "multi_modal_projector": projector}

    def encode(self, tower: Any, pixels: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        hidden = siglip(tower.vision_tower, self.normalized(pixels["colours"], dtype))
        features: Tensor = tower.multi_modal_projector(hidden)
        return features.flatten(0, 1)


class Gemma4Vision(Vision):
    """An image keeps its shape, and is scaled to a budget of tokens. Each pools some patches."""

    PROCESSOR, OPTIONS = "Gemma4ImageProcessorPil", ("max_soft_tokens",)

    def __init__(self, config: Any, settings: Options, options: Options, context: int) -> None:
        super().__init__(config, settings, options, context)
        self.two_way = config.text_config.use_bidirectional_attention == "vision"

    def text(self, spell: Spell, tokens: int, grid: tuple[int, int]) -> str:
        return _framed(self.config, spell, tokens)

    def most_tokens(self, options: Options) -> int:
        budget = {**self.options, **options}.get("max_soft_tokens", self.processor.max_soft_tokens)
        checks.one_of("max_soft_tokens", budget, _SOFT_TOKENS)
        return int(budget)

    def largest(self) -> tuple[tuple[int, int], Options]:
        return (35 * 48, 32 * 48), {"max_soft_tokens": 35 * 32}

    def processed(self, image: Any, options: Options) -> Processed:
        """Without the padding, the tower needs no mask."""
        made = self.preprocessed(image, max_soft_tokens=self.most_tokens(options))
        colours, places = made["pixel_values"][0], made["image_position_ids"][0]
        real = places[:, 0] >= 0
        pixels = {"colours": colours[real].astype(np.uint8), "places": places[real]}
        return Processed(pixels, int(made["num_soft_tokens_per_image"][0]))

    def _patches(self, pixels: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """With their places, as a batch of one. The tower rounds them itself."""
        colours, places = pixels["colours"], pixels["places"]
        patches = self.normalized(colours.view(-1, 3), torch.float32)
        return patches.view(1, *colours.shape), places[None]

    def parts(self) -> dict[str, torch.nn.Module]:
        from transformers.models.gemma4 import modeling_gemma4 as code

        hf, text = self.config.vision_config, self.config.text_config
        embedder = code.Gemma4MultimodalEmbedder(hf, text)
        return {"vision_tower": code.Gemma4VisionModel(hf), "embed_vision": embedder}

    def encode(self, tower: Any, pixels: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        """The tower's own `forward` would look for padding, and wait for the device to do so."""
        (x, places), hf, own = self._patches(pixels), self.config.vision_config, tower.vision_tower
        padding, tokens = places[..., 0] < 0, x.shape[1] // hf.pooling_kernel_size**2
        x = own.encoder(own.patch_embedder(x, places, padding), None, places).last_hidden_state
        x = own.pooler(x, places, padding, tokens)[0][0]
        if hf.standardize:
            x = (x - own.std_bias.float()) * own.std_scale.float()
        features: Tensor = tower.embed_vision(x.to(dtype))
        return features


class Gemma4UnifiedVision(Gemma4Vision):
    """It has no tower, and embeds each token's pixels directly."""

    def __init__(self, config: Any, settings: Options, options: Options, context: int) -> None:
        # Its own processor needs torchvision. That joins the patches that Gemma 4 would pool.
        joined = {"patch_size": config.vision_config.model_patch_size, "pooling_kernel_size": 1}
        super().__init__(config, {**settings, **joined}, options, context)

    @staticmethod
    def rearrange(checkpoint: Checkpoint) -> None:
        checkpoint.rename(r"^vision_embedder\.", "embed_vision.")
        checkpoint.rename(r"^embed_vision\.(?=embedding_proj)", r"\g<0>multimodal_embedder.")

    def parts(self) -> dict[str, torch.nn.Module]:
        from transformers.models.gemma4_unified import modeling_gemma4_unified as code

        hf, text = self.config.vision_config, self.config.text_config
        return {"embed_vision": code.Gemma4UnifiedVisionEmbedder(hf, text)}

    def encode(self, tower: Any, pixels: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        features: Tensor = tower.embed_vision(
            *self._patches(pixels), return_dict=True
        ).pooler_output
        return features[0]


def _framed(config: Any, spell: Spell, tokens: int) -> str:
    inside = spell(config.image_token_id) * tokens
    return spell(config.boi_token_id) + inside + spell(config.eoi_token_id)
