"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: an image's tokens have a row and a column."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from vllm_rocm import checks
from vllm_rocm.layers.vision import Arrays, Options, Processed, Rotate, Spell, Vision, projected

_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # both are areas
_SECTIONS = ("mrope_section", "mrope_interleaved")


def _attention(
    own: Any, rotate: Rotate, x: Tensor, cu_seqlens: Tensor, position_embeddings: Any, **_: Any
) -> Tensor:
    """That of a tower's block, in fewer passes over memory and fewer calls than transformers'."""
    qkv, results, start = own.qkv(x).view(len(x), 3, own.num_heads, -1), [], 0
    rotate(qkv[:, :2].flatten(1, 2), *position_embeddings)
    for length, windows in itertools.groupby(cu_seqlens.diff().tolist()):  # like ones in one call
        end = start + length * len(list(windows))
        q, k, v = (
            each[start:end].unflatten(0, (-1, length)).transpose(1, 2) for each in qkv.unbind(1)
        )
        result = functional.scaled_dot_product_attention(q, k, v)
        results.append(result.transpose(1, 2).reshape(end - start, -1))
        start = end
    out: Tensor = own.proj(torch.cat(results) if results[1:] else results[0])
    return out


class GridVision(Vision):
    """A token is a square of patches, and the image is scaled into a range of areas."""

    OPTIONS = (*_EDGES, "size")
    JOINS = True
    MAX_ASPECT = 190  # the processor refuses 200

    def _areas(self, options: Options) -> dict[str, int]:
        areas = {edge: self.processor.size[edge] for edge in _EDGES.values()}
        for each in (self.options, options):
            if not isinstance(size := each.get("size", {}), Mapping):
                raise checks.invalid("size", "an object", size)
            areas |= checks.known_options(size, tuple(areas), (), {})
            areas |= {edge: each[name] for name, edge in _EDGES.items() if name in each}
        most = checks.integer("max_pixels", areas["longest_edge"], 1)
        least = checks.integer("min_pixels", areas["shortest_edge"], 1)
        return {"shortest_edge": min(least, most), "longest_edge": most}

    @property
    def _side(self) -> int:
        return int(self.processor.patch_size * self.processor.merge_size)

    def most_tokens(self, options: Options) -> int:
        return -(-self._areas(options)["longest_edge"] // self._side**2)

    def largest(self) -> tuple[tuple[int, int], Options]:
        side = self._side * math.isqrt(min(self.most_tokens(self.options), self.context))
        return (side, side), self.options

    def processed(self, image: Any, options: Options) -> Processed:
        made, merged = (
            self.preprocessed(image, size=self._areas(options)),
            self.processor.merge_size,
        )
        grid = made["image_grid_thw"]
        pixels = {"colours": made["pixel_values"].astype(np.uint8), "grid_thw": grid}
        rows, columns = map(int, grid[0, 1:] // merged)
        return Processed(
            pixels | self._tables(torch.from_numpy(grid)), rows * columns, (rows, columns)
        )

    def speed_up(self, tower: torch.nn.Module, rotation: Callable[[int, int], Rotate]) -> None:
        modules: list[Any] = [each for each in tower.modules() if hasattr(each, "qkv")]
        for own in modules:
            rotate = rotation(2 * own.num_heads, own.qkv.in_features // own.num_heads)
            own.forward = partial(_attention, own, rotate)

    def _tables(self, grid: Tensor) -> Arrays:
        """The tower would make them from the grid on the device, and wait for that."""
        from transformers.vision_utils import get_vision_position_ids

        return {"position_ids": get_vision_position_ids(grid, self.processor.merge_size).numpy()}


class Qwen25Vision(GridVision):
    PROCESSOR, TEXT_TYPE = "Qwen2VLImageProcessorPil", "qwen2"
    ON_HOST, JOINS = ("grid_thw", "cu_window_seqlens"), False
    TOWER: ClassVar[str] = "qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel"

    def __init__(self, config: Any, settings: Options, options: Options, context: int) -> None:
        super().__init__(config, settings, options, context)
        text = config.text_config
        size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        count = int(size * text.rope_parameters.get("partial_rotary_factor", 1)) // 2
        self.axes = self._axes(text.rope_parameters.get("mrope_section"), count)

    def _axes(self, sections: list[int] | None, count: int) -> list[int]:
        axes = [axis for axis, size in enumerate(sections or (16, 24, 24)) for _ in range(size)]
        checks.one_of("The sum of mrope_section", len(axes), (count,))
        return axes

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

    def parts(self) -> dict[str, torch.nn.Module]:
        family, name = self.TOWER.split(".")
        module = getattr(getattr(transformers.models, family), f"modeling_{family}")
        visual = getattr(module, name)(self.config.vision_config)
        visual.patch_embed.forward = partial(projected, convolution=visual.patch_embed.proj)
        return {"visual": visual}

    def encode(self, tower: Any, pixels: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        colours = (tables := dict(pixels)).pop("colours")
        made = tower.visual(
            self.normalized(colours.unflatten(1, (3, -1)), dtype).flatten(1), **tables
        )
        return torch.cat([made.pooler_output, *(made.get("deepstack_features") or ())], dim=1)


class Qwen3Vision(Qwen25Vision):
    """Some of its tower's layers also feed the first layers of the text model."""

    TEXT_TYPE, TOWER = "qwen3", "qwen3_vl.Qwen3VLVisionModel"
    JOINS = True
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
        return super(Qwen25Vision, self)._tables(grid) | tables  # it has no windows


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
