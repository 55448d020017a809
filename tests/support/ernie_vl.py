"""ERNIE 4.5 VL's row in the table of tiny checkpoints that take images."""

import json
import re

import torch
import transformers

from tests.support.tiny_models import edit_json, edit_weights

START, MARK, END = "<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"
EXPERTS = 6


def _publish(folder):
    """A flat config and a processor that name code of their own, which is not there."""

    def rename(tensors):
        for name in list(tensors):
            flat = re.sub(r"^model\.vision_(model|tower)", "vision_model", name)
            tensors[flat.replace("language_model.", "")] = tensors.pop(name)
        assert tensors["model.layers.1.mlp.gate.weight_1"].shape[1] == EXPERTS
        assert f"model.layers.1.mlp.experts.{2 * EXPERTS - 1}.up_proj.weight" in tensors
        assert "model.resampler_model.spatial_linear.3.weight" in tensors

    nested = json.loads((folder / "config.json").read_text())
    flat, tower = nested["text_config"], nested["vision_config"]
    rope, layers = flat.pop("rope_parameters"), len(flat.pop("mlp_layer_types"))
    flat |= {key: nested[key] for key in nested if key.startswith(("image_", "architectures"))}
    flat |= {
        "model_type": "ernie4_5_moe_vl",
        "auto_map": {"AutoConfig": "configuration_ernie4_5_vl.Ernie4_5_VLMoEConfig"},
        "im_patch_id": flat.pop("image_token_id"),
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "default", "mrope_section": rope["mrope_section"]},
        "freq_allocation": rope["mrope_section"][2],
        "moe_num_experts": [EXPERTS, EXPERTS],
        "moe_layer_start_index": [1, 1],
        "moe_layer_end_index": [layers + 1, layers],
        "spatial_conv_size": 2,
        "vision_config": {key: tower[key] for key in ("depth", "num_heads", "patch_size")}
        | {"embed_dim": 32, "hidden_size": 32, "mlp_ratio": 2},
    }
    (folder / "config.json").write_text(json.dumps(flat))
    areas = {"min_pixels": 64, "max_pixels": 1024}
    own = {"auto_map": {"AutoImageProcessor": "processing_ernie4_5_vl.Ernie4_5_VLImageProcessor"}}
    own |= {"size": areas, "do_normalize": False, "do_rescale": False, "temporal_conv_size": 2}
    edit_json(folder / "preprocessor_config.json", **own, **areas)
    edit_weights(folder, rename)


def row(text, grid_inputs):
    def inputs(processor, tokenizer, text, images):
        made = grid_inputs(MARK)(processor, tokenizer, text, images)
        framed = torch.tensor(tokenizer.convert_tokens_to_ids([START, MARK, END]))
        return made | {"moe_mm_token_type_ids": torch.isin(made["input_ids"], framed).int()}

    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [3, 3, 2]}
    experts = {"moe_num_experts": EXPERTS, "moe_k": 2, "moe_intermediate_size": [48, 16]}
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    areas = {"shortest_edge": 256, "longest_edge": 4096}
    return {
        "model_type": "ernie4_5_vl_moe",
        "config": {
            "text_config": text | experts | {"num_hidden_layers": 3, "rope_parameters": rope},
            "vision_config": tower | {"patch_size": 4},
            "tie_word_embeddings": False,
        },
        "tokens": {
            "image_start_token_id": START,
            "image_token_id": MARK,
            "image_end_token_id": END,
        },
        "placeholder": START + MARK + END,
        "image_processor": lambda: transformers.Ernie4_5_VLMoeImageProcessorPil(
            patch_size=4, size=areas
        ),
        "inputs": inputs,
        "publish": _publish,
    }
