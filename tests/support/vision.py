"""Tiny checkpoints that take images, and what transformers makes of a prompt with some."""

import json
from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import ernie_vl, smolvlm
from tests.support import gemma_vision as gemma
from tests.support.families import DELTA, DELTA_MOE, QWEN3_MOE
from tests.support.tiny_models import (
    SIZES,
    VOCAB_SIZE,
    byte_level_tokenizer,
    edit_json,
    edit_weights,
    randomized,
)

# A template that shows images, as PLACEHOLDER.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {% if m.content is string %}"
    "{{ m.content }}{% else %}{% for p in m.content %}{% if p.type == 'image' %}PLACEHOLDER"
    "{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
TEXT = SIZES | {"vocab_size": VOCAB_SIZE + 64, "max_position_embeddings": 512}


class Seeing(NamedTuple):
    model_type: str
    config: dict
    tokens: dict  # special ones, by their key in the config. A key with a leading _ is none of its.
    placeholder: str
    image_processor: Callable
    # From the image processor, the tokenizer, a text and its images: transformers' model inputs.
    inputs: Callable
    publish: Callable | None = None  # rewrites a folder into the layout that its makers publish
    finish: Callable | None = None  # changes transformers' model before it is saved


def picture(seed, width=40, height=28):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(noise)


def grid_inputs(mark):
    """transformers' own processors for these need torchvision, for videos."""

    def inputs(processor, tokenizer, text, images):
        made = processor(images, return_tensors="pt")
        first, *rest = text.split(mark)
        counts = made["image_grid_thw"].prod(1) // processor.merge_size**2
        text = first + "".join(mark * int(n) + each for n, each in zip(counts, rest, strict=True))
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        is_image = ids == tokenizer.convert_tokens_to_ids(mark)
        return {**made, "input_ids": ids, "mm_token_type_ids": is_image.int()}

    return inputs


def qwen(model_type, text, vision, sections, publish=None):
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": sections}
    tower = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
    tower |= {"patch_size": 4, "out_hidden_size": TEXT["hidden_size"]}
    return Seeing(
        model_type,
        {"text_config": TEXT | {"rope_parameters": rope} | text, "vision_config": tower | vision},
        {
            "vision_start_token_id": "<|vision_start|>",
            "image_token_id": "<|image_pad|>",
            "vision_end_token_id": "<|vision_end|>",
        },
        "<|vision_start|><|image_pad|><|vision_end|>",
        lambda: transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=4096),
        grid_inputs("<|image_pad|>"),
        publish,
    )


def flat_qwen(folder):
    """One level of config, the RoPE type mrope, and the tower beside the text model."""

    def flatten(tensors):
        for name in list(tensors):
            flat = name.replace("model.language_model.", "model.").replace("model.visual", "visual")
            tensors[flat] = tensors.pop(name)

    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    text |= {"rope_theta": rope["rope_theta"], "model_type": "qwen2_5_vl"}
    edit_json(folder / "config.json", "text_config", **text)
    edit_weights(folder, flatten)


def inputs_first(folder):
    def transpose(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            if tensors[name].shape[1:] in ((80, 96), (96, 40)):
                tensors[name] = tensors[name].mT.contiguous()

    edit_weights(folder, transpose)


LEARNT = {"num_position_embeddings": 36}
DEEP = LEARNT | {"deepstack_visual_indexes": [0, 1]}
THREE = {"num_hidden_layers": 3}
WINDOWS = {"window_size": 16, "fullatt_block_indexes": [1]}
MODELS = {
    "ernie-vl": Seeing(**ernie_vl.row(TEXT, grid_inputs)),
    "qwen2.5-vl": qwen("qwen2_5_vl", {}, WINDOWS, [2, 3, 3], flat_qwen),
    "qwen3-vl": qwen("qwen3_vl", THREE, DEEP, [4, 2, 2]),
    "qwen3-vl-moe": qwen(
        "qwen3_vl_moe",
        THREE | QWEN3_MOE | {"moe_intermediate_size": 40},
        DEEP,
        [4, 2, 2],
        inputs_first,
    ),
    "qwen3.5": qwen("qwen3_5", DELTA, LEARNT, [2, 1, 1]),
    "qwen3.5-moe": qwen("qwen3_5_moe", DELTA_MOE, LEARNT, [2, 1, 1]),
    **{name: Seeing(**row) for name, row in gemma.rows(TEXT).items()},
    "smolvlm": Seeing(**smolvlm.row("idefics3", TEXT)),
    "smolvlm2": Seeing(**smolvlm.row("smolvlm", TEXT)),
}


def write_vision_model(folder, name="qwen3-vl"):
    """Returns transformers' model."""
    seeing = MODELS[name]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE.replace("PLACEHOLDER", seeing.placeholder),
    )
    tokenizer.add_tokens(list(seeing.tokens.values()), special_tokens=True)
    ids = {k: tokenizer.convert_tokens_to_ids(v) for k, v in seeing.tokens.items() if k[0] != "_"}
    config = transformers.AutoConfig.for_model(seeing.model_type, **deepcopy(seeing.config), **ids)
    torch.manual_seed(0)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config, **options))
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.ndim > 3):  # convolutions
            weight.normal_(std=weight[0].numel() ** -0.5)
        if seeing.finish:
            seeing.finish(model)
        model.lm_head.weight[config.image_token_id] = 0  # transformers refuses it in an output
    for each in (model, tokenizer, seeing.image_processor()):
        each.save_pretrained(folder)
    return model.eval()


def oracle_inputs(folder, name, text, images):
    seeing, tokenizer = MODELS[name], transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return dict(seeing.inputs(seeing.image_processor(), tokenizer, text, images))


def oracle_logprobs(model, inputs, output=()):
    """At each position of the prompt and of an output that follows it, in one pass."""
    inputs, more = dict(inputs), torch.tensor([list(output)], dtype=torch.long)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], more], 1)
    inputs.pop("attention_mask", None)
    for name in (name for name in inputs if name.endswith("token_type_ids")):
        inputs[name] = torch.cat([inputs[name], torch.zeros_like(more)], 1)
    with torch.no_grad():
        return model(**inputs, use_cache=False).logits[0].float().log_softmax(-1)
