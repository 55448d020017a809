"""With an adapter, tokens equal those of the merged model in transformers."""

import pytest
import torch

from tests.support import packed_models, pooling
from tests.support.adapters import adapted_tokens, write_adapter
from tests.support.draft_head import write_model_with_head
from tests.support.engines import (
    PROMPT,
    force_triton,
    greedy,
    load_oracle,
    metric,
    oracle_tokens,
    random_prompts,
    start,
    worker_of,
)
from tests.support.fake_graphs import fake_graphs
from tests.support.families import MODELS
from tests.support.fp8_models import write_fp8_model
from tests.support.tiny_models import write_model
from vllm_rocm.lora.request import LoRARequest
from vllm_rocm.sampling_params import BeamSearchParams

PROMPTS = random_prompts(1, 17, 33, 40)


def check(llm, base, folder, **options):
    """Two adapters and the base, in one batch."""
    first, merged = write_adapter(folder, base, 1, **options)
    second, partly = write_adapter(folder, base, 2, 3, r"(v_proj|up_proj|proj|fc2|dense|o)$")
    requests, oracles = [first, None, second, first], [merged, base, partly, merged]
    expected = [oracle_tokens(*pair, 6) for pair in zip(oracles, PROMPTS, strict=True)]
    assert expected[3] != oracle_tokens(base, PROMPTS[3], 6)
    assert adapted_tokens(llm, PROMPTS, greedy(6), requests) == expected


@pytest.mark.parametrize("name", [name for name in MODELS if "dynamic" not in name])
def test_every_family_takes_adapters(name, tmp_path):
    model = write_model(tmp_path, MODELS[name][0], **MODELS[name][1])
    check(start(model, enable_lora=True, max_loras=2), load_oracle(model), tmp_path)


def test_a_model_in_transformers_own_code_takes_adapters(tiny, tmp_path):
    llm = start(tiny, enable_lora=True, max_loras=2, model_impl="transformers")
    check(llm, load_oracle(tiny), tmp_path)


@pytest.mark.parametrize("name", ["awq", "compressed-older", "compressed-mixed"])
def test_packed_weights_take_adapters(name, tmp_path):
    """The second holds its channels in another order, and the third cannot fuse projections."""
    narrow, wide = packed_models.write_packed(tmp_path, *packed_models.FORMATS[name])
    check(start(narrow, enable_lora=True, max_loras=2), load_oracle(wide), tmp_path)


def test_an_adapter_reads_the_input_that_an_fp8_gemm_quantizes(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_FP8_ACTIVATIONS", "1")
    narrow, wide = write_fp8_model(tmp_path, "fp8-block")
    request, merged = write_adapter(tmp_path, base := load_oracle(wide))
    llm = start(narrow, enable_lora=True)
    assert "quantize" in worker_of(llm).choices.summary()
    output = llm.generate([PROMPT], greedy(1, prompt_logprobs=0), lora_request=request)[0]
    ours = torch.tensor([next(iter(each.values())).logprob for each in output.prompt_logprobs[1:]])

    def error(model):
        logprobs = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
        return (logprobs[range(len(ours)), PROMPT[1:]] - ours).abs().mean()

    assert error(merged) < error(base) / 4


def test_the_triton_kernels_serve_a_model(tiny, tmp_path, monkeypatch):
    force_triton(monkeypatch, "LORA")
    llm = start(tiny, enable_lora=True, max_loras=2)
    assert worker_of(llm).choices.summary()["add_adapters"] == "triton"
    check(llm, load_oracle(tiny), tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "lora_alpha": 4}),
        ("llama", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "lora_alpha": 2}),
        ("llama", {"rank_pattern": {"1.self_attn.v_proj": 2}, "alpha_pattern": {"q_proj": 3}}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
        ("phi4-mini", {"target_modules": ["qkv_proj", "gate_up_proj"], "layers_to_transform": [1]}),
    ],
)
@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_an_adapter_that_peft_saved_loads(family, settings, safe, tmp_path):
    import peft

    model = write_model(tmp_path, MODELS[family][0], **MODELS[family][1])
    config = peft.LoraConfig(r=6, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    adapted = peft.get_peft_model(load_oracle(model), config)
    adapted.save_pretrained(tmp_path / "adapter", safe_serialization=safe)
    expected = oracle_tokens(adapted.merge_and_unload(), PROMPT, 10)
    assert expected != oracle_tokens(load_oracle(model), PROMPT, 10)
    request = LoRARequest("tuned", 1, tmp_path / "adapter")
    llm = start(model, enable_lora=True)
    assert adapted_tokens(llm, [PROMPT], greedy(10), request) == [expected]


@pytest.mark.parametrize("drafts", [None, {"method": "ngram", "num_speculative_tokens": 2}])
def test_more_adapters_than_places_take_turns_in_graphs(drafts, tiny, tmp_path, monkeypatch):
    """In chunks, overlapped and preempted, with ranks that differ."""
    fake_graphs(monkeypatch)
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", "1")
    base, prompts = load_oracle(tiny), random_prompts(*[20, 30] * 6)
    pairs = [(None, base), *(write_adapter(tmp_path, base, n, 7 - n) for n in range(1, 6))] * 2
    expected = [oracle_tokens(m, p, 20) for (_, m), p in zip(pairs, prompts, strict=True)]
    limits = {"max_num_batched_tokens": 13, "num_gpu_blocks_override": 7}
    llm = start(tiny, enable_lora=True, max_loras=2, speculative_config=drafts, **limits)
    assert adapted_tokens(llm, prompts, greedy(20), [each for each, _ in pairs]) == expected
    assert metric(llm, "num_preemptions") > 0
    assert worker_of(llm).runner.graphs.replays > 20


def test_beams_and_samples_keep_their_adapter(tiny, tmp_path):
    request, merged = write_adapter(tmp_path, load_oracle(tiny))
    merged.save_pretrained(tmp_path / "merged")
    ours, whole = start(tiny, enable_lora=True), start(tmp_path / "merged", tokenizer=str(tiny))

    def tokens(llm, lora):
        beams = llm.beam_search([PROMPT], BeamSearchParams(3, 8, ignore_eos=True), lora)[0]
        params = greedy(8, temperature=1, n=3, seed=1)
        samples = llm.generate([PROMPT], params, lora_request=lora)[0].outputs
        return [each.tokens for each in beams.sequences], [each.token_ids for each in samples]

    assert tokens(ours, request) == tokens(whole, None) != tokens(ours, None)


@pytest.mark.parametrize(("kind", "mode"), [("qwen3", "lasttoken"), ("bert", "mean")])
def test_pooling_models_take_adapters(kind, mode, tmp_path):
    base = pooling.write_pooling_model(tmp_path, kind)
    pooling.write_modules(tmp_path, pooling.pooled_by(mode))
    request, merged = write_adapter(tmp_path, base, targets="layer")
    llm = start(tmp_path, runner="pooling", enable_lora=True)
    found = pooling.embeddings(llm, PROMPTS[2:], lora_request=[request, None])
    pairs = zip((merged, base), PROMPTS[2:], strict=True)
    expected = torch.cat([pooling.expected_vectors(model, [each], mode) for model, each in pairs])
    pooling.assert_close(pooling.unit(found), pooling.unit(expected))


def test_a_draft_head_changes_no_token_of_an_adapter(tmp_path):
    model = write_model_with_head(tmp_path, echo=True)
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    check(start(model, enable_lora=True, speculative_config=drafts), load_oracle(model), tmp_path)
