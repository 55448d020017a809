"""Each sampling option through the whole engine, with steps overlapped."""

import math
import shutil

import pytest

from tests.support.engines import (
    complete,
    greedy,
    load_oracle,
    metric,
    oracle_tokens,
    random_prompts,
    start,
    tokens_of,
)
from tests.support.tiny_models import EOS, edit_json
from vllm_rocm import SamplingParams

PROMPTS = random_prompts(30, 9, 17, 24)


@pytest.fixture(scope="module", autouse=True)
def _overlapped():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ROCM_OVERLAP", "1")
        yield


def by_hand(prompt, params):
    def adjust(logits, output):
        for token, bias in (params.logit_bias or {}).items():
            logits[token] += bias
        for token in {*prompt, *output}:
            logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token in set(output):
            logits[token] -= params.presence_penalty + params.frequency_penalty * output.count(
                token
            )
        if params.allowed_token_ids:
            logits[[t for t in range(len(logits)) if t not in params.allowed_token_ids]] = -math.inf
        return logits

    return adjust


def test_each_row_of_a_batch_gets_its_own_rules(tiny, llm):
    few = list(range(10, 22))
    settings = [
        greedy(30, **options)
        for options in (
            {},
            {"repetition_penalty": 1.8},
            {"repetition_penalty": 0.6},
            {"presence_penalty": -1.5},
            {"allowed_token_ids": few},
            {"allowed_token_ids": few, "frequency_penalty": 0.7, "presence_penalty": 0.5},
            {"logit_bias": {7: 4.0, 8: 3.5, 9: -math.inf}, "frequency_penalty": 0.2},
        )
    ]
    oracle, prompt = load_oracle(tiny), PROMPTS[0]
    expected = [oracle_tokens(oracle, prompt, 30, by_hand(prompt, params)) for params in settings]
    assert len(set(map(tuple, expected))) == len(settings)
    assert tokens_of(llm, [prompt] * len(settings), settings) == expected


def test_a_bad_word_is_banned_only_where_the_output_would_complete_it(llm):
    q, z, j = (llm.get_tokenizer().convert_tokens_to_ids(letter) for letter in "QZJ")
    bias = {q: 90, z: 60, j: 30}
    assert complete(llm, [q], greedy(4, logit_bias=bias, bad_words=["QQ"])).text == "QZQZ"
    assert complete(llm, [q], greedy(4, logit_bias=bias, bad_words=["Q", "ZZZ"])).text == "ZZJZ"


def test_a_seed_fixes_the_sample_whatever_the_batch_and_across_preemption(tiny, llm):
    options = {
        "max_tokens": 40,
        "ignore_eos": True,
        "top_p": 0.9,
        "top_k": 50,
        "frequency_penalty": 1.0,
    }
    settings = [SamplingParams(seed=seed, repetition_penalty=1.3, **options) for seed in range(4)]
    alone = [complete(llm, p, s).token_ids for p, s in zip(PROMPTS, settings, strict=True)]
    small = start(tiny, num_gpu_blocks_override=8, max_num_batched_tokens=16)
    assert tokens_of(small, PROMPTS, settings) == alone
    assert metric(small, "num_preemptions") > 0
    assert metric(small, "generation_tokens") == 160
    assert metric(small, "prompt_tokens") == sum(map(len, PROMPTS))


def test_unseeded_requests_differ_and_follow_the_engines_seed(tiny):
    params = SamplingParams(ignore_eos=True)
    first, again, other = (tokens_of(start(tiny, seed=s), [[5], [5]], params) for s in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-4}, {"temperature": 1e-30}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1.0}],
)
def test_extreme_settings_tend_to_greedy(llm, options):
    params = SamplingParams(max_tokens=12, ignore_eos=True, **options)
    assert tokens_of(llm, PROMPTS, params) == tokens_of(llm, PROMPTS, greedy(12))


def test_every_eos_id_of_the_generation_config_counts(tiny, tmp_path):
    folder, second = shutil.copytree(tiny, tmp_path / "model"), 50
    edit_json(
        folder / "generation_config.json", eos_token_id=[EOS, second], top_k=3, max_new_tokens=9
    )
    llm = start(folder)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=3, max_tokens=9)
    assert start(folder, generation_config="vllm").get_default_sampling_params() == SamplingParams()

    def run(**options):
        output = complete(
            llm,
            [5],
            SamplingParams(logit_bias={second: 90, EOS: 60, 7: 30}, max_tokens=8, **options),
        )
        return output.token_ids, output.finish_reason, output.stop_reason

    assert run() == ([second], "stop", second)
    assert run(allowed_token_ids=[EOS]) == ([EOS], "stop", None)
    assert run(min_tokens=5) == ([7] * 5 + [second], "stop", second)
    assert run(ignore_eos=True) == ([second] * 8, "length", None)
    assert run(ignore_eos=True, stop_token_ids=[second]) == ([second], "stop", second)


def test_an_eos_id_that_only_config_json_has_does_not_stop(tiny):
    llm = start(tiny, hf_overrides={"eos_token_id": 7})
    assert (
        complete(llm, [5], SamplingParams(max_tokens=3, allowed_token_ids=[7])).token_ids == [7] * 3
    )
