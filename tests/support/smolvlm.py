"""SmolVLM's row in the table of tiny checkpoints that take images."""

import json

import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from tests.support.tiny_models import edit_json


def _inputs(image_processor, tokenizer, text, images, **options):
    """The second generation's processor writes the same, but needs torchvision for videos."""
    processor = transformers.Idefics3Processor(image_processor, tokenizer, image_seq_len=4)
    return processor(text=text, images=images, return_tensors="pt", **options)


def _publish(folder):
    """Its makers' files name classes that transformers lacks, and have the older RoPE."""
    text = json.loads((folder / "config.json").read_text())["text_config"]
    text |= {"rope_theta": text.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    text |= {"architectures": ["VLlama3ForCausalLM"], "perceiver_config": {"model_type": "vllama3"}}
    edit_json(folder / "config.json", text_config=text)
    edit_json(folder / "preprocessor_config.json", video_sampling={"fps": 1})
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))


def row(model_type, text):
    """As in the larger models, the second's patches leave a margin of each tile."""
    tile = {"idefics3": 16, "smolvlm": 18}[model_type]
    tower = {"hidden_size": 32, "intermediate_size": 48, "image_size": tile, "patch_size": 4}
    tower |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    sizes = {"size": {"longest_edge": 2 * tile}, "max_image_size": {"longest_edge": tile}}
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    markers = ["<fake_token_around_image>", "<global-img>", *places[1:]]  # one is plain text
    kind = {"idefics3": Idefics3ImageProcessorPil, "smolvlm": SmolVLMImageProcessorPil}[model_type]
    return {
        "model_type": model_type,
        "config": {"text_config": text | {"model_type": "llama"}, "vision_config": tower},
        "tokens": {"image_token_id": "<image>"} | {f"_{each}": each for each in markers},
        "placeholder": "<image>",
        "image_processor": lambda: kind(**sizes),
        "inputs": _inputs,
        "publish": _publish,
    }
