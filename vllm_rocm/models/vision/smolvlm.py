"""SmolVLM of both generations: an image becomes rows of square tiles, and then an overview."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.layers.vision import Options, Processed, Spell, Vision, siglip

_AROUND = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # the processor goes no further


class SmolVision(Vision):
    OPTIONS = ("size", "do_image_splitting", "max_image_size")
    JOINS = True

    def __init__(self, config: Any, settings: Options, options: Options, context: int) -> None:
        super().__init__(config, settings, options, context)
        hf = config.vision_config
        self._tile, self._side = hf.image_size, hf.image_size // hf.patch_size
        self._per_tile: int = (self._side // config.scale_factor) ** 2
        checks.one_of("do_resize", self.processor.do_resize, (True,))

    @cached_property
    def processor(self) -> Any:
        # From its module, since the top level of transformers 5.17 would demand torchvision.
        from transformers.models.idefics3.image_processing_pil_idefics3 import (
            Idefics3ImageProcessorPil,
        )

        return Idefics3ImageProcessorPil(**self.settings)

    def _chosen(self, options: Options) -> dict[str, Any]:
        given = self.options | dict(options)
        own = self.processor.max_image_size["longest_edge"]
        checks.one_of("max_image_size", own, (self._tile,))
        if (tile := given.get("max_image_size")) not in (None, only := {"longest_edge": own}):
            raise checks.invalid("max_image_size", f"the tower's, {only}", tile)
        size = given.get("size", {"longest_edge": self.processor.size["longest_edge"]})
        if not isinstance(size, Mapping) or size.keys() != {"longest_edge"}:
            raise checks.invalid("size", "an object with only longest_edge", size)
        edge = checks.integer("longest_edge", size["longest_edge"], 1, _LONGEST_EDGE)
        splits = given.get("do_image_splitting", self.processor.do_image_splitting)
        checks.boolean("do_image_splitting", splits)
        return {"size": {"longest_edge": edge}, "do_image_splitting": splits}

    def most_tokens(self, options: Options) -> int:
        size, splits = self._chosen(options).values()
        across: int = -(-size["longest_edge"] // self._tile)
        return self._per_tile * (across**2 + 1 if splits and across > 1 else 1)

    def processed(self, image: Any, options: Options) -> Processed:
        chosen = self._chosen(options)
        made = self.preprocessed(image, do_pad=False, return_row_col_info=True, **chosen)
        tiles, grid = made["pixel_values"][0], (made["rows"][0][0], made["cols"][0][0])
        return Processed(
            {"colours": np.ascontiguousarray(tiles, np.uint8)}, len(tiles) * self._per_tile, grid
        )

    def text(self, spell: Spell, tokens: int, grid: tuple[int, int]) -> str:
        tile, (rows, columns) = spell(self.token) * self._per_tile, grid
        lines = [
            "".join(f"{_AROUND}<row_{row + 1}_col_{at + 1}>{tile}" for at in range(columns))
            for row in range(rows)
        ]
        return "\n".join(lines) + "\n\n" * bool(rows) + f"{_AROUND}<global-img>{tile}{_AROUND}"

    def parts(self) -> dict[str, torch.nn.Module]:
        from transformers.models.idefics3 import modeling_idefics3 as hf  # both generations'

        return {
            "vision_model": hf.Idefics3VisionTransformer(self.config.vision_config),
            "connector": hf.Idefics3Connector(self.config),
        }

    def encode(self, tower: Any, pixels: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        hidden = siglip(tower.vision_model, self.normalized(pixels["colours"], dtype))
        features: Tensor = tower.connector(hidden)
        return features.flatten(0, 1)
