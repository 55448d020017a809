"""SmolVLM's options, and the real models. test_images.py has its schedules."""

import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.support.engines import greedy, start
from tests.support.tiny_models import edit_json
from tests.support.vision import MODELS, oracle_logprobs, picture, write_vision_model


def assert_agrees(llm, oracle, inputs, prompt, count):
    (output,) = llm.generate(prompt, greedy(count, logprobs=0), use_tqdm=False)
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    tokens, scores = list(output.outputs[0].token_ids), output.outputs[0].logprobs
    best, theirs = oracle_logprobs(oracle, inputs, tokens[:-1])[-count:].max(-1)
    assert tokens == theirs.tolist()
    ours = [each[token].logprob for token, each in zip(tokens, scores, strict=True)]
    assert ours == pytest.approx(best.tolist(), abs=3e-4)
    return output.outputs[0].text


def test_options_choose_the_tiles_within_those_of_the_start(tmp_path):
    oracle, seeing = write_vision_model(tmp_path, "smolvlm"), MODELS["smolvlm"]
    at_start, image = {"size": {"longest_edge": 48}}, picture(0)
    llm = start(tmp_path, mm_processor_kwargs=at_start)
    prompt = {"prompt": "a<image>b", "multi_modal_data": {"image": image}}
    parts = seeing.image_processor(), transformers.AutoTokenizer.from_pretrained(tmp_path)
    own_tile = {"max_image_size": {"longest_edge": 16}}  # as vLLM's examples give it
    for options in ({}, own_tile, {"size": {"longest_edge": 16}}, {"do_image_splitting": False}):
        inputs = seeing.inputs(*parts, prompt["prompt"], [image], **at_start | options)
        assert_agrees(llm, oracle, inputs, prompt | {"mm_processor_kwargs": options}, 3)
    for options, message in (
        ({"size": {"longest_edge": 49}}, "could take 68 tokens, but memory is set aside for 40"),
        ({"size": {"height": 16, "width": 16}}, "size must be"),
        ({"size": {"longest_edge": 0}}, "longest_edge must be"),
        ({"max_image_size": {"longest_edge": 32}}, "max_image_size must be"),
        ({"do_image_splitting": "no"}, "do_image_splitting must be"),
    ):
        with pytest.raises(ValueError, match=message):
            llm.generate(prompt | {"mm_processor_kwargs": options})


@pytest.mark.parametrize("change", [{"do_resize": False}, {"max_image_size": {"longest_edge": 32}}])
def test_a_processor_that_does_not_fit_the_tower_is_refused(tmp_path, change):
    write_vision_model(tmp_path, "smolvlm")
    edit_json(tmp_path / "preprocessor_config.json", **change)
    with pytest.raises(ValueError, match=f"{next(iter(change))} must be"):
        start(tmp_path)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SmolVLM-256M-Instruct", {}),
        ("SmolVLM2-256M-Video-Instruct", {"do_image_splitting": False}),
    ],
)
def test_a_real_checkpoint_matches_transformers(name, options):
    model, image = f"HuggingFaceTB/{name}", Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(image).ellipse((260, 20, 380, 140), "red")
    # The second generation's own processor needs torchvision, for videos.
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(model),
        transformers.AutoTokenizer.from_pretrained(model),
        image_seq_len=64,
    )
    llm = start(model, max_model_len=1024)
    parts = [{"type": "image"}, {"type": "text", "text": "What colour is the circle?"}]
    text = llm.get_tokenizer().apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=False
    )
    inputs = processor(text=text, images=[image], return_tensors="pt", **options)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    prompt = {"prompt": text, "multi_modal_data": {"image": image}, "mm_processor_kwargs": options}
    assert "red" in assert_agrees(llm, oracle, inputs, prompt, 16).lower()
    parts[0]["image"] = image
    (output,) = llm.chat(
        [{"role": "user", "content": parts}], greedy(1), mm_processor_kwargs=options
    )
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
