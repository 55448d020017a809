"""Qwen's and ERNIE's way to see, in which an image's tokens have a row and a column."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm import checks
from vllm_rocm.layers.vision import Arrays, Options, Processed, Rotate, Vision

_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # both are areas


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

    @property
    def _head_size(self) -> int:
        """Of the text model."""
        text = self.config.text_config
        return int(getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)

    def most_tokens(self, options: Options) -> int:
        return -(-self._areas(options)["longest_edge"] // self._side**2)

    def largest(self) -> tuple[tuple[int, int], Options]:
        side = self._side * math.isqrt(min(self.most_tokens(self.options), self.context))
        return (side, side), self.options

    def processed(self, image: Any, options: Options) -> Processed:
        made = self.preprocessed(image, size=self._areas(options))
        grid = made["image_grid_thw"]
        pixels = {"colours": made["pixel_values"].astype(np.uint8), "grid_thw": grid}
        rows, columns = map(int, grid[0, 1:] // self.processor.merge_size)
        pixels |= self._tables(torch.from_numpy(grid))
        return Processed(pixels, rows * columns, (rows, columns))

    def speed_up(self, tower: torch.nn.Module, rotation: Callable[[int, int], Rotate]) -> None:
        modules: list[Any] = [each for each in tower.modules() if hasattr(each, "qkv")]
        for own in modules:
            rotate = rotation(2 * own.num_heads, own.qkv.in_features // own.num_heads)
            own.forward = partial(_attention, own, rotate)

    def _tables(self, grid: Tensor) -> Arrays:
        """The tower would make them from the grid on the device, and wait for that."""
        from transformers.vision_utils import get_vision_position_ids

        return {"position_ids": get_vision_position_ids(grid, self.processor.merge_size).numpy()}

    def _patches_and_tables(
        self, pixels: Mapping[str, Tensor], dtype: torch.dtype
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The tower's input, and its keywords."""
        tables = dict(pixels)
        colours = tables.pop("colours").unflatten(1, (3, -1))
        return self.normalized(colours, dtype).flatten(1), tables
