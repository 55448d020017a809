"""Models whose layers keep different tokens, with the features that touch the cache."""

import json

import pytest
import torch

from tests.support.engines import (
    PROMPT,
    first_logits,
    force_triton,
    greedy,
    load_oracle,
    metric,
    oracle_tokens,
    random_prompts,
    start,
    tokens_of,
    worker_of,
)
from tests.support.families import MODELS
from tests.support.tiny_models import edit_weights, write_model
from vllm_rocm import SamplingParams
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.kernels.cases import relative_error

NGRAM = {"method": "ngram", "prompt_lookup_min": 1}


def write(folder, name, **changes):
    return write_model(folder, MODELS[name][0], **MODELS[name][1] | changes)


def test_gemma3_runs_a_long_request_in_the_bytes_of_three_full_layers(tmp_path):
    sizes = {"num_hidden_layers": 6, "layer_types": None, "max_position_embeddings": 2048}
    model, (prompt,) = write(tmp_path, "gemma3", sliding_window=100, **sizes), random_prompts(1470)
    layer_bytes = 1500 * 2 * 2 * 16 * 4
    llm = start(
        model,
        num_gpu_blocks_override=None,
        kv_cache_memory_bytes=3 * layer_bytes,
        max_model_len=1500,
    )
    assert [(g.window, g.pages) for g in worker_of(llm).pool.groups] == [(0, 1), (100, 5)]
    expected = [oracle_tokens(load_oracle(model), prompt, 30)]
    assert tokens_of(llm, [prompt], greedy(30)) == expected
    assert tokens_of(llm, [prompt], greedy(30)) == expected
    assert (metric(llm, "num_preemptions"), metric(llm, "prefix_cache_hits")) == (0, 1456)


def test_a_model_with_only_windows_keeps_its_whole_context_in_a_small_cache(tmp_path):
    model, (prompt,) = write(tmp_path, "mistral"), random_prompts(200)
    llm = start(model, num_gpu_blocks_override=3)
    assert tokens_of(llm, [prompt], greedy(56)) == [oracle_tokens(load_oracle(model), prompt, 56)]


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        ("gemma4-shared-kv", None),
        ("phi4-mini", None),
        ("gemma3", "llama"),
        ("llama", "gemma4"),
        ("gpt-oss", "gpt-oss"),
    ],
)
def test_drafts_change_no_token(name, draft, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", "1")
    model, prompts = write(tmp_path / "model", name), [PROMPT[:5] * 3, PROMPT, PROMPT[:9] * 6]
    how = {"model": str(write(tmp_path / "draft", draft))} if draft else NGRAM
    llm = start(model, speculative_config=how | {"num_speculative_tokens": 3})
    params = greedy(40, allowed_token_ids=None if draft else [5, 6, 7])  # so that n-grams repeat
    assert tokens_of(llm, prompts, params) == tokens_of(start(model), prompts, params)
    drafted, accepted = (metric(llm, f"spec_decode_num_{n}_tokens") for n in ("draft", "accepted"))
    assert drafted > 0
    assert name != draft or accepted == drafted


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["gpt-oss", "gemma2"])
@pytest.mark.slow
def test_full_layers_read_a_shared_prefix_once_beside_windows(name, tmp_path, monkeypatch):
    force_triton(monkeypatch, "DECODE_ATTN")
    monkeypatch.setenv("VLLM_ROCM_SHARED_PREFIX_ATTN", "1")
    llm = start(model := write(tmp_path, name))
    params = SamplingParams(n=2, top_k=1, max_tokens=3, ignore_eos=True)
    samples = llm.generate([PROMPT], params, use_tqdm=False)[0].outputs
    expected = oracle_tokens(load_oracle(model), PROMPT, 3)
    assert [each.token_ids for each in samples] == [expected] * 2
    assert worker_of(llm).runner.steps_sharing_prefixes > 0


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gemma4-shared-kv", "gpt-oss"])
def test_an_fp8_cache_stays_near_the_wide_one(name, tmp_path):
    def soften(tensors):  # unscaled scores of random heads are too sharp for any rounding
        for key in tensors:
            if "gemma4" in name and key.endswith("q_norm.weight"):
                tensors[key] /= 8

    every_expert = {"num_experts_per_tok": 6}  # a choice that rounding tips would hide all else
    edit_weights(model := write(tmp_path, name, **every_expert), soften)
    assert (
        1e-4 < relative_error(first_logits(model, kv_cache_dtype="fp8"), first_logits(model)) < 0.2
    )


def test_a_request_that_fails_takes_the_blocks_behind_its_window_out_of_the_cache(tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][7] = torch.nan

    edit_weights(model := write(tmp_path, "mistral"), poison)
    llm, (prompt,) = start(model, max_num_batched_tokens=16), random_prompts(100)
    prompt = [max(token, 8) for token in prompt]
    engine = llm.llm_engine
    engine.add_request("fails", {"prompt_token_ids": [*prompt, 7]}, greedy(1))
    outputs = [output for _ in range(9) for output in engine.step()]
    assert outputs[-1].outputs[0].finish_reason == "error"
    assert llm.generate([prompt[:40]], greedy(1), use_tqdm=False)[0].num_cached_tokens == 0


def test_doctor_counts_what_windows_hold(tmp_path, capsys):
    sizes = {"num_hidden_layers": 6, "layer_types": None, "max_position_embeddings": 2**20}
    model = str(write(tmp_path, "gemma3", **sizes))
    options = ["--arch=gfx942", "--json", "--num-gpu-blocks-override=100"]
    assert main(["doctor", model, *options, "--max-model-len=9000"]) == 0
    assert json.loads(capsys.readouterr().out)["fit"]["kv_cache_tokens"] == 1600
    assert main(["doctor", model, *options, "--max-model-len=9900"]) == 1
    capsys.readouterr()
    assert main(["doctor", model, options[0], options[2], "--max-model-len=9000"]) == 0
    assert "1,600 tokens of KV cache (context: 9,000)" in capsys.readouterr().out
