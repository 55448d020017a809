"""With images too, tokens and scores are transformers', however they are scheduled."""

import functools
import shutil
from copy import deepcopy

import pytest
import torch

from tests.support.engines import greedy, metric, start, worker_of
from tests.support.vision import (
    MODELS,
    oracle_inputs,
    oracle_logprobs,
    picture,
    write_vision_model,
)
from vllm_rocm import SamplingParams
from vllm_rocm.sampling_params import BeamSearchParams

TEXTS = {
    "the quick brown fox and the lazy dog @ jumps over": [picture(0)],
    "@": [picture(1, 17, 60)],
    "seven engines\n@\nand@@ schedule their tokens": [picture(2), picture(3, 9, 9), picture(0)],
}


class Case:
    def __init__(self, folder, name):
        self.folder, self.name, self.oracle = folder, name, write_vision_model(folder, name)
        self.prompts = [self.prompt(text, images) for text, images in TEXTS.items()]
        # The same text, but another image.
        self.prompts.append(self.prompt(next(iter(TEXTS)), [picture(4)]))
        self.inputs = functools.cache(self._inputs)

    def prompt(self, text, images):
        text = text.replace("@", MODELS[self.name].placeholder)
        return {"prompt": text, "multi_modal_data": {"image": images}}

    def _inputs(self, at):
        text, data = self.prompts[at].values()
        return oracle_inputs(self.folder, self.name, text, data["image"])

    def assert_scores(self, at, tokens, scores, *, greedy=False):
        every = oracle_logprobs(self.oracle, self.inputs(at), tokens[:-1])[-len(tokens) :]
        ours = [each[token].logprob for token, each in zip(tokens, scores, strict=True)]
        assert ours == pytest.approx(every[range(len(tokens)), tokens].tolist(), abs=3e-4)
        assert not greedy or every.argmax(-1).tolist() == tokens

    def check(self, llm, count=12):
        """Beside a prompt without images."""
        prompts = [*self.prompts, "paged attention"]
        *outputs, _ = llm.generate(prompts, greedy(count, logprobs=0), use_tqdm=False)
        for at, output in enumerate(outputs):
            assert output.prompt_token_ids == self.inputs(at)["input_ids"][0].tolist()
            made = output.outputs[0]
            self.assert_scores(at, list(made.token_ids), made.logprobs, greedy=True)
        return outputs

    def least_step(self, llm):
        """The fewest tokens a step in which all its images fit."""
        expand = functools.partial(
            llm._engine.builder.image_prompts.expanded, add_special_tokens=True
        )
        images = [each.image for prompt in self.prompts for each in expand(prompt)["images"]]
        return max(image.end - image.start + 1 if image.two_way else 7 for image in images)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(f"sees-{name}")) for name in MODELS],
)
def case(request, tmp_path_factory):
    return Case(tmp_path_factory.mktemp("model"), request.param)


def test_batched_cached_chunked_and_preempted(case, monkeypatch):
    llm = start(case.folder, num_gpu_blocks_override=512)
    first = case.check(llm)
    assert first[0].outputs[0].cumulative_logprob != first[3].outputs[0].cumulative_logprob
    assert case.check(llm)[2].num_cached_tokens
    assert llm.reset_prefix_cache()
    case.check(llm)
    assert worker_of(llm).runner.images.num_encoded == 5 + llm._engine.config.device.is_gpu

    monkeypatch.setenv("VLLM_ROCM_OVERLAP", "1")
    blocks = (len(first[2].prompt_token_ids) + 40) // 16 + 1
    step = case.least_step(llm)
    for count in range(blocks, blocks + 8):  # in some pools, those that are admitted all fit
        llm = start(case.folder, max_num_batched_tokens=step, num_gpu_blocks_override=count)
        case.check(llm, 40)
        if metric(llm, "num_preemptions"):
            break
    assert metric(llm, "num_preemptions") > 0


def test_samples_beams_and_the_scores_of_a_prompt(case, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", "1")
    step = case.least_step(start(case.folder)) + 2
    llm = start(case.folder, max_num_batched_tokens=step, max_num_seqs=3)
    for at in (1, 2):
        params = SamplingParams(
            n=4, seed=1, max_tokens=8, logprobs=0, allowed_token_ids=[*range(2, 99)]
        )
        for each in llm.generate(case.prompts[at], params, use_tqdm=False)[0].outputs:
            case.assert_scores(at, list(each.token_ids), each.logprobs)
        params = BeamSearchParams(beam_width=3, max_tokens=6, ignore_eos=True)
        for beam in llm.beam_search([case.prompts[at]], params)[0].sequences:
            case.assert_scores(at, beam.tokens[-6:], beam.logprobs)
        (output,) = llm.generate(case.prompts[at], greedy(1, prompt_logprobs=0), use_tqdm=False)
        ids, every = output.prompt_token_ids[1:], oracle_logprobs(case.oracle, case.inputs(at))
        ours = [each[t].logprob for t, each in zip(ids, output.prompt_logprobs[1:], strict=True)]
        assert ours == pytest.approx(every[range(len(ids)), ids].tolist(), abs=3e-4)


def test_drafts_change_nothing(case):
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    llm = start(case.folder, speculative_config=drafts, num_gpu_blocks_override=512)
    case.check(llm, 30)
    assert metric(llm, "spec_decode_num_drafts") > 0


def test_ids_may_hold_the_marks_or_all_of_the_tokens(case):
    llm, prompt = start(case.folder), case.prompts[2]
    whole, data = case.inputs(2)["input_ids"][0].tolist(), prompt["multi_modal_data"]
    for ids in (llm.get_tokenizer().encode(prompt["prompt"]), whole):
        given = {"prompt_token_ids": ids, "multi_modal_data": data}
        (output,) = llm.generate(given, greedy(3, logprobs=0), use_tqdm=False)
        assert output.prompt_token_ids == whole
        case.assert_scores(2, list(output.outputs[0].token_ids), output.outputs[0].logprobs)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (5, 3), (3, 40), (3000, 2)])
def test_an_image_may_be_tiny_or_very_wide(case, size):
    llm = start(case.folder)
    (output,) = llm.generate(case.prompt("a@b", [picture(0, *size)]), greedy(2), use_tqdm=False)
    assert output.outputs[0].finish_reason == "length"


def test_the_published_layout_loads_with_its_tower_and_without(case, tmp_path):
    folder = shutil.copytree(case.folder, tmp_path / "published")
    if publish := MODELS[case.name].publish:
        publish(folder)
    case.check(llm := start(folder, num_gpu_blocks_override=512), 3)
    blind = start(folder, language_model_only=True)
    assert worker_of(blind).weight_bytes < worker_of(llm).weight_bytes
    ours, theirs = (each.generate("a fox", greedy(), use_tqdm=False)[0] for each in (llm, blind))
    assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
    with pytest.raises(ValueError, match="language_model_only"):
        blind.generate(case.prompts[0])


@pytest.mark.gpu
def test_in_16_bits_nothing_compiles_or_waits_and_decoding_is_in_graphs(case, monkeypatch):
    import triton

    llm, compiled = start(case.folder, dtype="bfloat16", num_gpu_blocks_override=512), []
    replays = worker_of(llm).runner.graphs.replays
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = llm.generate(case.prompts, greedy(5, logprobs=0), use_tqdm=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (compiled, worker_of(llm).runner.graphs.replays - replays >= 4) == ([], True)
    narrow, errors = deepcopy(case.oracle).bfloat16(), []
    for at, output in enumerate(each.outputs[0] for each in outputs):
        tokens, inputs = list(output.token_ids), case.inputs(at)
        rounded = {k: v.bfloat16() if v.is_floating_point() else v for k, v in inputs.items()}
        exact, theirs = (
            oracle_logprobs(*each, tokens[:-1])[range(-5, 0), tokens]
            for each in ((case.oracle, inputs), (narrow, rounded))
        )
        ours = torch.tensor(
            [each[t].logprob for t, each in zip(tokens, output.logprobs, strict=True)]
        )
        errors.append(torch.stack([ours - exact, theirs - exact]).abs())
    ours, theirs = torch.cat(errors, 1).mean(1).tolist()
    print(f"{case.name}: {ours / theirs:.2f} times transformers' own error")
    assert ours < 2 * theirs


@pytest.mark.slow
def test_ranks_change_nothing(case):
    case.check(start(case.folder, tensor_parallel_size=2, num_gpu_blocks_override=512))
