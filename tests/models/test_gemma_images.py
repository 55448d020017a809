"""What only Gemma does with images. `test_images.py` has the schedules."""

import functools

import pytest
import transformers

from tests.models.test_images import Case
from tests.support.engines import force_triton, greedy, start, worker_of
from tests.support.vision import MODELS, oracle_logprobs, picture
from vllm_rocm import EngineArgs
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.loading.survey import survey
from vllm_rocm.models.gemma import Gemma3
from vllm_rocm.models.gemma4 import Gemma4

TWO_WAY = ["gemma3", "gemma4", "gemma4-unified"]
SLIDING, FULL = "sliding_attention", "full_attention"
PAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 10}


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    return functools.cache(lambda name: Case(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", TWO_WAY)
@pytest.mark.parametrize("flipped", [SLIDING, FULL])
def test_the_comparison_notices_the_wrong_mask_in_either_type_of_layer(
    case_of, name, flipped, monkeypatch
):
    family = Gemma3 if name == "gemma3" else Gemma4
    monkeypatch.setattr(family, "CAUSAL", {*family.CAUSAL} ^ {flipped})
    llm = start(case_of(name).folder, num_gpu_blocks_override=512)
    with pytest.raises(AssertionError, match="approx"):
        case_of(name).check(llm)


@pytest.mark.parametrize("name", TWO_WAY[:2])
def test_tritons_kernel_serves_images_and_hits_that_end_inside_one(case_of, name, monkeypatch):
    force_triton(monkeypatch, "FLASH")
    case = case_of(name)
    llm, prompt = start(case.folder), case.prompts[1]
    assert worker_of(llm).choices.summary()["prefill_attention"] == "triton"
    for _ in range(2):
        (output,) = llm.generate(prompt, greedy(2, logprobs=0), use_tqdm=False)
        case.assert_scores(1, list(output.outputs[0].token_ids), output.outputs[0].logprobs)
    hit, soft = output.num_cached_tokens, case.oracle.config.image_token_id
    assert output.prompt_token_ids[hit - 1 : hit + 2] == [soft] * 3


@pytest.mark.parametrize("at_start", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", PAN),
        ("gemma3", PAN | {"pan_and_scan_max_num_crops": 2}),
        *((name, {"max_soft_tokens": 140}) for name in ("gemma4", "gemma4-small", TWO_WAY[2])),
    ],
    ids=str,
)
def test_the_processors_options_give_more_tokens(case_of, name, options, at_start):
    case, seeing, images = case_of(name), MODELS[name], [picture(0, 70, 20), picture(1, 30, 30)]
    prompt = case.prompt("look\n@ and\n\n@\nhere", images)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(case.folder)
    inputs, usual = (
        dict(seeing.inputs(seeing.image_processor(), tokenizer, prompt["prompt"], images, **each))
        for each in (options, {})
    )
    assert inputs["input_ids"].numel() > usual["input_ids"].numel()
    given = {"mm_processor_kwargs": options}
    llm = start(case.folder, **given if at_start else {})
    prompt |= {} if at_start else given
    (output,) = llm.generate(prompt, greedy(4, logprobs=0), use_tqdm=False)
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    tokens, scores = list(output.outputs[0].token_ids), output.outputs[0].logprobs
    every = oracle_logprobs(case.oracle, inputs, tokens[:-1])[-4:]
    ours = [each[token].logprob for token, each in zip(tokens, scores, strict=True)]
    assert ours == pytest.approx(every[range(4), tokens].tolist(), abs=3e-4)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gemma3", {"do_pan_and_scan": "yes"}, "do_pan_and_scan"),
        ("gemma3", PAN | {"pan_and_scan_min_crop_size": 0}, "min_crop_size"),
        ("gemma3", PAN | {"pan_and_scan_min_ratio_to_activate": "2"}, "min_ratio"),
        ("gemma3", PAN | {"pan_and_scan_max_num_crops": 9}, "at its start"),
        ("gemma4", {"max_soft_tokens": 100}, "70, 140, 280, 560, 1120"),
        ("gemma4", {"max_soft_tokens": 280}, "max_num_batched_tokens is 100"),
    ],
)
def test_bad_options_are_refused(case_of, name, options, message):
    llm = start(case_of(name).folder, max_num_batched_tokens=100)
    with pytest.raises(ValueError, match=message):
        llm.generate(case_of(name).prompts[0] | {"mm_processor_kwargs": options})


def test_the_default_step_holds_an_image_of_the_size_that_the_start_asks_for(case_of):
    case, longer = case_of("gemma4"), {"max_position_embeddings": 2048}
    llm = start(case.folder, mm_processor_kwargs={"max_soft_tokens": 560}, hf_overrides=longer)
    (output,) = llm.generate(case.prompts[0], greedy(1), use_tqdm=False)
    assert len(output.prompt_token_ids) > 512


@pytest.mark.parametrize("name", [*TWO_WAY, "gemma4-small"])
def test_without_images_no_layer_is_two_way(case_of, name):
    for is_blind in (False, True):
        args = EngineArgs(str(case_of(name).folder), language_model_only=is_blind)
        operations = survey(resolve_config(args)).operations
        found = any(getattr(each, "two_way", False) for each in operations)
        assert found == (name in TWO_WAY and not is_blind)
