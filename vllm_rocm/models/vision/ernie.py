"""ERNIE 4.5 VL, from the files that Baidu publishes or those that transformers saves."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.layers.vision import Options, Spell
from vllm_rocm.models.family import check_fixed
from vllm_rocm.models.vision.grid import GridVision
from vllm_rocm.weights.checkpoint import Checkpoint

_TEXT_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings", "use_bias"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act"),
    *("rms_norm_eps", "moe_intermediate_size", "moe_k", "tie_word_embeddings"),
)
_TOWER_KEYS = ("depth", "hidden_size", "hidden_act", "num_heads", "patch_size")
# Baidu's code can do other things with these, and transformers' cannot.
_FIXED = {
    "rope_3d": True,
    "moe_gate_act": "softmax",
    "moe_group_experts": False,
    "moe_norm_gate_logits": True,
    "compression_ratio": 1,
}


def _some(values: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: values[key] for key in keys if values.get(key) is not None}


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """Baidu's config as transformers' class takes it. Its pairs are for text and for images."""

    def both(key: str, default: int) -> list[int]:
        return value if isinstance(value := flat.get(key, default), list) else [value]

    check_fixed(flat, _FIXED)
    if len(set(counts := both("moe_num_experts", 0))) > 1:
        raise checks.invalid("moe_num_experts", "the same for text and images", counts)
    layers, interval = flat["num_hidden_layers"], flat.get("moe_layer_interval", 1)
    first, last = min(both("moe_layer_start_index", 0)), max(both("moe_layer_end_index", -1))
    sparse = range(layers)[first : last + 1 or None]
    size = flat.get("head_dim") or flat["hidden_size"] // flat["num_attention_heads"]
    side = (size // 2 - (time := flat.get("freq_allocation", 20))) // 2
    rope = flat.get("rope_scaling") or flat.get("rope_parameters") or {}
    text = _some(flat, *_TEXT_KEYS, "rope_theta") | {
        "moe_num_experts": counts[0],
        "moe_num_shared_experts": flat.get("moe_num_shared_experts") or 0,
        "mlp_layer_types": [
            "sparse" if at in sparse and (at + 1) % interval == 0 else "dense"
            for at in range(layers)
        ],
        "rope_parameters": rope | {"mrope_section": [side, side, time]},
    }
    tower = _some(own := flat["vision_config"], *_TOWER_KEYS) | {
        "intermediate_size": int(own["hidden_size"] * own.get("mlp_ratio", 4)),
        "spatial_merge_size": flat.get("spatial_conv_size", 2),
    }
    markers = _some(flat, "image_start_token_id", "image_end_token_id", "tie_word_embeddings")
    return dict(markers, image_token_id=flat["im_patch_id"], text_config=text, vision_config=tower)


class ErnieVision(GridVision):
    PROCESSOR, ON_HOST = "Ernie4_5_VLMoeImageProcessorPil", ("grid_thw",)
    IS_FRAMED, OTHER_MARK = True, "<|image@placeholder|>"

    def __init__(self, config: Any, settings: Options, options: Options, context: int) -> None:
        # Baidu's code overrules the rest of its file: it always normalizes, and has these areas.
        hf, size = config.vision_config, settings.get("size") or {}
        if "longest_edge" not in size:
            area = (hf.patch_size * hf.spatial_merge_size) ** 2
            size = {"shortest_edge": 4 * area, "longest_edge": 6177 * area}
        settings = _some(settings, "image_mean", "image_std", "rescale_factor", "resample")
        settings |= {"size": size, "patch_size": hf.patch_size, "merge_size": hf.spatial_merge_size}
        super().__init__(config, settings, options, context)
        rope = config.text_config.rope_parameters
        height, width, time = rope.get("mrope_section", (22, 22, 20))
        checks.one_of("The width's part of mrope_section", width, (height,))
        self.axes = [1, 2] * height + [0] * time
        checks.one_of("The sum of mrope_section", len(self.axes), (self._head_size // 2,))

    @classmethod
    def config_of(cls, values: dict[str, Any]) -> Any:
        nested = _nested(values) if "im_patch_id" in values else values
        return transformers.Ernie4_5_VLMoeConfig(**nested)

    @classmethod
    def text_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"text_config": cls.config_of(values).text_config.to_dict()}

    @staticmethod
    def rearrange(checkpoint: Checkpoint) -> None:
        checkpoint.rename(r"^vision_model\.", "vision_tower.")
        for index, name in ((0, "fc1"), (2, "fc2"), (3, "ln")):
            checkpoint.rename(rf"_linear\.{index}\.", f"_linear.{name}.")

    def placeholder(self, spell: Spell) -> str:
        ids = self.config.image_start_token_id, self.token, self.config.image_end_token_id
        return "".join(map(spell, ids))

    def parts(self) -> dict[str, torch.nn.Module]:
        tower = transformers.Ernie4_5_VLMoeVisionTransformerPretrainedModel
        resampler = transformers.Ernie4_5_VLMoeVariableResolutionResamplerModel(self.config)
        # An image is both frames of a pair. Picking those by index would wait for the device.
        resampler._temporal_slicing = lambda x, _: x.repeat(1, 2)  # noqa: SLF001
        return {"vision_tower": tower(self.config.vision_config), "resampler_model": resampler}

    def encode(self, tower: Any, pixels: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        patches, tables = self._patches_and_tables(pixels, dtype)
        hidden = tower.vision_tower(patches, **tables).last_hidden_state
        features: Tensor = tower.resampler_model(hidden, tables["grid_thw"])
        return features
