"""Gemma's rows in the table of families that take images. All images are longer than a window."""

import ast
import json
import math
import re
from functools import partial
from pathlib import Path

import torch
import transformers

from tests.support.families import GEMMA, GEMMA4, KEYS_AS_VALUES, NO_LAYER_INPUTS, SHARED_KV
from tests.support.tiny_models import edit_json, edit_weights

BOI, SOFT, EOI = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
LINE_BREAKS = {f"_{count}": "\n" * count for count in (2, 3, 4)}  # one token each, as in Gemma's
TOKENS_OF_4 = {
    "boi_token_id": "<|image>",
    "image_token_id": "<|image|>",
    "eoi_token_id": "<image|>",
}
PATCHES = {"patch_size": 2, "pooling_kernel_size": 3}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2}
# The mask of a last layer changes no token after an image.
TURNS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
UNIFIED_IN_MEMORY = (  # transformers saves it as it is published, unless it is told not to
    ("embed_vision", "embed_vision.multimodal_embedder"),
    ("vision_embedder", "embed_vision"),
)
AUDIO = ("model.audio_tower.layers.0.weight", "model.embed_audio.embedding_projection.weight")


def gemma3_inputs(processor, tokenizer, text, images, **options):
    names = {"boi_token": BOI, "image_token": SOFT, "eoi_token": EOI}
    tokenizer = type(tokenizer).from_pretrained(tokenizer.name_or_path, **names)
    whole = transformers.Gemma3Processor(processor, tokenizer, image_seq_length=16)
    return whole(images=[images], text=[text], return_tensors="pt", **options)


def gemma4_inputs(processor, tokenizer, text, images, **options):
    """transformers' own processor needs torchvision, for videos."""
    made = processor(images, return_tensors="pt", **options)
    boi, mark, eoi = TOKENS_OF_4.values()
    text, *rest = text.split(mark)
    for count, after in zip(made.pop("num_soft_tokens_per_image"), rest, strict=True):
        text += boi + mark * int(count) + eoi + after
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    is_image = ids == tokenizer.convert_tokens_to_ids(mark)
    return {**made, "input_ids": ids, "mm_token_type_ids": is_image.int()}


def unified_inputs(*arguments, **options):
    """Gemma 4's patches, joined by transformers' function. Its module needs torchvision."""
    folder = Path(transformers.__file__).parent / "models/gemma4_unified"
    source = ast.parse((folder / "image_processing_gemma4_unified.py").read_text())
    source.body = [each for each in source.body if getattr(each, "name", "") == "patches_merge"]
    exec(ast.unparse(source), names := {"math": math, "torch": torch})
    made, keys = gemma4_inputs(*arguments, **options), ("pixel_values", "image_position_ids")
    joined = []
    for patches, places in zip(*map(made.get, keys), strict=True):
        real = places[:, 0] >= 0
        joined.append(names["patches_merge"](patches[real], places[real], int(real.sum()) // 9))
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_value=-1)
    return made | dict(zip(keys, map(pad, zip(*joined, strict=True)), strict=True))


def renamed(folder, *pairs, more=()):
    def rename(tensors):
        for pattern, replacement in pairs:
            names = [name for name in tensors if re.search(pattern, name)]
            assert names, pattern
            for name in names:
                tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)
        tensors |= {name: torch.zeros(3) for name in more}

    edit_weights(folder, rename)


def sparse_gemma3(folder):
    """The configs leave out their defaults, and the processor's file has nulls."""
    values = json.loads((folder / "config.json").read_text())
    kinds = {"text_config": transformers.Gemma3TextConfig}
    for key, kind in (kinds | {"vision_config": transformers.SiglipVisionConfig}).items():
        usual = kind().to_dict() | {"model_type": None, "layer_types": TURNS["layer_types"]}
        values[key] = {k: v for k, v in values[key].items() if v != usual.get(k)}
    values["text_config"]["sliding_window_pattern"] = 2
    edit_json(folder / "config.json", **values)
    nulls = dict.fromkeys(["do_pan_and_scan", "pan_and_scan_max_num_crops", "do_convert_rgb"])
    edit_json(folder / "preprocessor_config.json", image_seq_length=16, **nulls)
    renamed(folder, (r"^(model\.)?vision_tower\.(vision_model\.)?", "vision_tower.vision_model."))


def with_bounds(model):
    """Some bounds bite, and others stay infinite."""
    for name, buffer in model.named_buffers():
        if name.endswith(("input_min", "output_max")):
            buffer.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
        elif name.endswith(("std_bias", "std_scale")):
            buffer.uniform_(0.5, 3)


def with_causal_full_layers(model):
    """Its `forward` alone makes them two-way. Its masks for `generate` are Google's and vLLM's."""

    def add_masks(_, arguments, options):
        if (kinds := options.get("mm_token_type_ids")) is not None:
            like = torch.empty(*kinds.shape, 0)
            masks = model.create_masks_for_generate(model.config, like, None, None, None, kinds)
            options = options | {"attention_mask": masks}
        return arguments, options

    model.register_forward_pre_hook(add_masks, with_kwargs=True)


def rows(sizes):
    def gemma4(text, vision, **changes):
        return {
            "model_type": "gemma4",
            "config": {"text_config": sizes | GEMMA4 | text, "vision_config": PATCHES | vision},
            "tokens": TOKENS_OF_4,
            "placeholder": TOKENS_OF_4["image_token_id"],
            "image_processor": partial(
                transformers.Gemma4ImageProcessorPil, max_soft_tokens=70, **PATCHES
            ),
            "inputs": gemma4_inputs,
            "publish": partial(renamed, more=AUDIO),
            "finish": with_bounds,
        } | changes

    siglip = TOWER | {"image_size": 32, "patch_size": 4, "vision_use_head": False}
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 3360}
    two_way = TURNS | KEYS_AS_VALUES | {"use_bidirectional_attention": "vision"}
    return {
        "gemma3": {
            "model_type": "gemma3",
            "config": {
                "text_config": sizes | GEMMA | TURNS,
                "vision_config": siglip,
                "mm_tokens_per_image": 16,
            },
            "tokens": {"boi_token_index": BOI, "image_token_index": SOFT, "eoi_token_index": EOI}
            | LINE_BREAKS,
            "placeholder": BOI,
            "image_processor": partial(
                transformers.Gemma3ImageProcessorPil, size={"height": 32, "width": 32}
            ),
            "inputs": gemma3_inputs,
            "publish": sparse_gemma3,
        },
        "gemma4": gemma4(two_way | NO_LAYER_INPUTS, tower | {"standardize": True}),
        "gemma4-small": gemma4(
            SHARED_KV | {"vocab_size_per_layer_input": sizes["vocab_size"], "pad_token_id": 5},
            tower | {"use_clipped_linears": True},
        ),
        "gemma4-unified": gemma4(
            two_way,
            {"mm_embed_dim": 32, "output_proj_dims": 32},
            model_type="gemma4_unified",
            inputs=unified_inputs,
            publish=lambda folder: renamed(folder, *UNIFIED_IN_MEMORY, more=AUDIO),
            finish=with_causal_full_layers,
        ),
    }
