"""Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.layers.vision import Arrays, Options, Spell, projected
from vllm_rocm.models.vision.grid import GridVision

_SECTIONS = ("mrope_section", "mrope_interleaved")


class QwenVision(GridVision):
    PROCESSOR = "Qwen2VLImageProcessorPil"
    TEXT_TYPE: ClassVar[str]  # the model type that its text model runs as
    TOWER: ClassVar[str]  # transformers' package, and the class there

    def __init__(self, config: Any, settings: Options, options: Options, context: int) -> None:
        super().__init__(config, settings, options, context)
        rope = config.text_config.rope_parameters
        count = int(self._head_size * rope.get("partial_rotary_factor", 1)) // 2
        self.axes = self._axes(rope.get("mrope_section"), count)

    @abstractmethod
    def _axes(self, sections: list[int] | None, count: int) -> list[int]:
        """For so many rotary frequencies."""

    @classmethod
    def text_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        text = cls.config_of(values).text_config.to_dict()
        rope = {k: v for k, v in text["rope_parameters"].items() if k not in (*_SECTIONS, "type")}
        return values | {
            "text_config": text | {"model_type": cls.TEXT_TYPE, "rope_parameters": rope}
        }

    def placeholder(self, spell: Spell) -> str:
        ids = self.config.vision_start_token_id, self.token, self.config.vision_end_token_id
        return "".join(map(spell, ids))

    def parts(self) -> dict[str, torch.nn.Module]:
        family, name = self.TOWER.split(".")
        module = getattr(getattr(transformers.models, family), f"modeling_{family}")
        visual = getattr(module, name)(self.config.vision_config)
        visual.patch_embed.forward = partial(projected, convolution=visual.patch_embed.proj)
        return {"visual": visual}

    def encode(self, tower: Any, pixels: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        patches, tables = self._patches_and_tables(pixels, dtype)
        made = tower.visual(patches, **tables)
        return torch.cat([made.pooler_output, *(made.get("deepstack_features") or ())], dim=1)


class Qwen25Vision(QwenVision):
    """Its tower attends within windows."""

    TEXT_TYPE, TOWER = "qwen2", "qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel"
    ON_HOST, JOINS = ("grid_thw", "cu_window_seqlens"), False

    def _axes(self, sections: list[int] | None, count: int) -> list[int]:
        axes = [axis for axis, size in enumerate(sections or (16, 24, 24)) for _ in range(size)]
        checks.one_of("The sum of mrope_section", len(axes), (count,))
        return axes

    def _tables(self, grid: Tensor) -> Arrays:
        from transformers.vision_utils import get_vision_window_index

        hf = self.config.vision_config
        order, starts = get_vision_window_index(
            grid, hf.spatial_merge_size, hf.window_size, hf.patch_size
        )
        return super()._tables(grid) | {
            "window_index": order.numpy(),
            "cu_window_seqlens": starts.numpy(),
        }


class Qwen3Vision(QwenVision):
    """Some of its tower's layers also feed the first layers of the text model."""

    TEXT_TYPE, TOWER = "qwen3", "qwen3_vl.Qwen3VLVisionModel"
    ON_HOST = ("grid_thw",)
    SECTIONS: ClassVar[tuple[int, ...]] = (24, 20, 20)

    def __init__(self, config: Any, settings: Options, options: Options, context: int) -> None:
        super().__init__(config, settings, options, context)
        fed = len(getattr(config.vision_config, "deepstack_visual_indexes", None) or ())
        checks.integer(
            "The number of deepstack layers", fed, 0, config.text_config.num_hidden_layers - 1
        )
        self.width *= 1 + fed

    def _axes(self, sections: list[int] | None, count: int) -> list[int]:
        return [
            at % 3 if at < 3 * (sections or self.SECTIONS)[at % 3] else 0 for at in range(count)
        ]

    def _tables(self, grid: Tensor) -> Arrays:
        from transformers.vision_utils import get_vision_interpolation_indices_and_weights

        hf = self.config.vision_config
        corners, weights = get_vision_interpolation_indices_and_weights(
            grid, math.isqrt(hf.num_position_embeddings), "bilinear", True, hf.spatial_merge_size
        )
        tables = {"interp_indices": corners.numpy(), "interp_weights": weights.numpy()}
        return super()._tables(grid) | tables


class Qwen3MoeVision(Qwen3Vision):
    TEXT_TYPE, TOWER = "qwen3_moe", "qwen3_vl_moe.Qwen3VLMoeVisionModel"

    @classmethod
    def text_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = super().text_values(values)
        return values | {"text_config": values["text_config"] | {"norm_topk_prob": True}}


class Qwen35Vision(Qwen3Vision):
    TOWER, SECTIONS = "qwen3_5.Qwen3_5VisionModel", (11, 11, 10)

    @classmethod
    def text_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values


class Qwen35MoeVision(Qwen35Vision):
    TOWER = "qwen3_5_moe.Qwen3_5MoeVisionModel"
