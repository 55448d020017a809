import math

import numpy as np
import pytest

from tests.support.engines import complete, greedy, random_prompts, start, tokens_of
from tests.support.tiny_models import BOS, VOCAB_SIZE
from vllm_rocm import LLM, EngineArgs, SamplingParams


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("temperature", value) for value in (math.nan, math.inf, -1, "hot", True)),
        *(("top_p", value) for value in (0, 1.5, math.nan)),
        *(("top_k", value) for value in (0.5, -2)),
        *(("repetition_penalty", value) for value in (0, math.inf, math.nan)),
        *(("seed", value) for value in (2**64, -(2**63) - 1, 1.5)),
        *(
            ("logit_bias", value)
            for value in ({1: math.nan}, {1: math.inf}, {-1: 1}, [1], {"x": 1})
        ),
        *(("stop", value) for value in ("", [1], ["\ud800"], ["x"] * 2000)),
        ("min_p", 2),
        ("presence_penalty", 3),
        ("frequency_penalty", math.nan),
        ("max_tokens", 0),
        ("min_tokens", 17),
        ("stop_token_ids", [-1]),
        ("allowed_token_ids", []),
        ("allowed_token_ids", [-1]),
        ("bad_words", "word"),
        ("ignore_eos", "no"),
        ("n", 0),
        ("logprobs", -2),
        ("structured_outputs", "a"),
    ],
)
def test_a_bad_sampling_option_is_refused_by_name(field, value):
    with pytest.raises(ValueError, match=field):
        SamplingParams(**{field: value})


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("max_num_seqs", 0),
        ("block_size", 24),
        ("gpu_memory_utilization", 90),
        ("dtype", "int8"),
        ("enforce_eager", "yes"),
        ("enable_mm_embeds", True),
        ("pipeline_parallel_size", 2),
        ("runner", "draft"),
    ],
)
def test_a_bad_or_lacking_engine_option_is_refused_by_name(field, value):
    with pytest.raises(ValueError, match=field):
        LLM("never-loaded", **{field: value})


def test_a_misspelt_option_suggests_the_right_one():
    with pytest.raises(TypeError, match="Did you mean temperature"):
        SamplingParams(temprature=1)
    with pytest.raises(ValueError, match="Did you mean max_model_len"):
        LLM("never-loaded", max_model_length=8)


def test_an_option_for_vllms_internals_warns_once(caplog):
    for _ in range(2):
        EngineArgs("model", swap_space=4, tensor_parallel_size=1, quantization=None)
    assert [record.message.split()[0] for record in caplog.records] == ["swap_space"]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        *(([5, token], {}, "prompt_token_ids") for token in (-1, VOCAB_SIZE, 2**70, 1.5, "a")),
        ([5], {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias"),
        ([5], {"stop_token_ids": [VOCAB_SIZE], "min_tokens": 2}, "stop_token_ids"),
        ([5], {"allowed_token_ids": [VOCAB_SIZE]}, "allowed_token_ids"),
        ([5], {"allowed_token_ids": [1], "min_tokens": 2}, "rule out"),
        ([], {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ("a\ud800", {}, "surrogate"),
        (None, {}, "prompt"),
        ({"promt": "a"}, {}, "Did you mean prompt"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, {}, "takes only text"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_works(llm, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        complete(llm, prompt, SamplingParams(**options))
    assert len(complete(llm, [5], greedy(2)).token_ids) == 2


def test_a_field_set_after_construction_is_checked_too(llm):
    params = SamplingParams()
    params.temperature = math.nan
    with pytest.raises(ValueError, match="temperature"):
        complete(llm, [5], params)
    assert params.logprob_token_ids is None
    with pytest.raises(ValueError, match=r"logprob_token_ids=\[5\] is not supported"):
        params.logprob_token_ids = [5]


def test_empty_text_is_refused_only_if_it_comes_to_no_token(llm, monkeypatch):
    assert llm.generate("", greedy(1), use_tqdm=False)[0].prompt_token_ids == [BOS]
    assert llm.generate([], use_tqdm=False) == []
    monkeypatch.setattr(llm.get_tokenizer(), "encode", lambda text, **_: [])
    with pytest.raises(ValueError, match="empty"):
        llm.generate("")


@pytest.mark.parametrize("top_k", [VOCAB_SIZE + 1, 2**31, -1])
def test_a_top_k_past_the_vocabulary_is_no_filter(llm, top_k):
    filtered, plain = (complete(llm, [5], SamplingParams(seed=1, top_k=k)) for k in (top_k, 0))
    assert filtered.token_ids == plain.token_ids


def test_numpy_values_are_accepted(llm):
    params = greedy(np.int64(3), top_p=np.float32(0.5), stop_token_ids=np.array([0, 1]))
    assert tokens_of(llm, np.array([[5, 6]]), params) == tokens_of(llm, [[5, 6]], greedy(3))


def test_nothing_runs_past_the_context(tiny):
    llm = start(tiny, max_model_len=32)
    fits, fills, overflows = random_prompts(31, 32, 33)
    for max_tokens in (None, 1, 100):
        output = complete(llm, fits, greedy(max_tokens))
        assert (len(output.token_ids), output.finish_reason) == (1, "length")
        for prompt in (fills, overflows):
            with pytest.raises(ValueError, match=f"has {len(prompt)} tokens.*max_model_len is 32"):
                complete(llm, prompt, greedy(max_tokens))
    assert len(complete(llm, fits[:20], greedy(None, min_tokens=10**12)).token_ids) == 12


def test_limits_that_cannot_be_met_fail_at_start(tiny):
    with pytest.raises(ValueError, match="supports 256 tokens"):
        start(tiny, max_model_len=257)
    with pytest.raises(ValueError, match="holds 64 tokens"):
        start(tiny, max_model_len=65, num_gpu_blocks_override=4)
    with pytest.raises(ValueError, match="Lower kv_cache_memory_bytes"):
        start(tiny, num_gpu_blocks_override=10**12)
    with pytest.raises(ValueError, match="Did you mean temperature"):
        start(tiny, override_generation_config={"temprature": 0})
    with pytest.raises(ValueError, match="Without chunked prefill"):
        start(tiny, enable_chunked_prefill=False, max_num_batched_tokens=64)


@pytest.mark.parametrize("drafts", [None, "ngram", "model"])
def test_the_context_is_what_the_cache_holds_and_a_reply_may_fill_it(tiny, llm, drafts):
    method = {"model": str(tiny)} if drafts == "model" else {"method": drafts}
    speculation = drafts and method | {"num_speculative_tokens": 3}
    small = start(tiny, num_gpu_blocks_override=4, speculative_config=speculation)
    assert small.llm_engine.model_config.max_model_len == 64
    too_long, growing, short = random_prompts(100, 50, 5)
    with pytest.raises(ValueError, match="max_model_len is 64"):
        complete(small, too_long, greedy())
    options = {"n": 3, "seed": 1, "ignore_eos": True}
    filling = SamplingParams(max_tokens=None, **options)
    outputs = small.generate([growing, short], [filling, greedy(5)], use_tqdm=False)
    expected = llm.generate([growing], SamplingParams(max_tokens=14, **options), use_tqdm=False)
    assert [o.token_ids for o in outputs[0].outputs] == [o.token_ids for o in expected[0].outputs]
    assert [o.finish_reason for output in outputs for o in output.outputs] == ["length"] * 4


def test_only_params_of_equal_values_and_types_share_their_settings(llm):
    prompts, options = [[7, 8]] * 4, {"max_tokens": 6, "ignore_eos": True}
    params = [SamplingParams(seed=seed, **options) for seed in (1, 2, None, None)]
    together = tokens_of(llm, prompts, params)
    assert together[:2] == [complete(llm, [7, 8], each).token_ids for each in params[:2]]
    assert len(set(map(tuple, together))) == 4
    for name, value in (("n", True), ("top_p", True), ("temperature", False)):
        setattr(other := greedy(6), name, value)
        assert other == greedy(6)
        with pytest.raises(ValueError, match=f"Prompt 1: {name}"):
            llm.generate(prompts[:2], [greedy(6), other], use_tqdm=False)


def test_params_that_cannot_be_pickled_keep_their_own_settings(llm):
    class Local(SamplingParams):
        pass

    params = [Local(max_tokens=count, ignore_eos=True) for count in (2, 3)]
    assert list(map(len, tokens_of(llm, [[7], [7]], params))) == [2, 3]


def test_a_refused_call_leaves_nothing_behind(llm):
    with pytest.raises(ValueError, match="Prompt 2: The prompt has 300 tokens"):
        llm.generate(random_prompts(3, 4, 300), greedy())
    assert not llm.llm_engine.has_unfinished_requests()
    assert [output.prompt_token_ids for output in llm.generate([[7]], greedy())] == [[7]]
