"""Models that run through transformers' own code give its answers, or are refused by name."""

import logging

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from tests.models.test_families import check_every_schedule
from tests.support.engines import (
    DEVICE,
    PROMPT,
    first_logits,
    greedy,
    load_oracle,
    oracle_tokens,
    random_prompts,
    start,
    tokens_of,
    worker_of,
)
from tests.support.fake_graphs import fake_graphs, has_graphs
from tests.support.families import GEMMA, GRANITE, MIXED, MODELS, WINDOWED, rope
from tests.support.fp8_models import write_fp8_model
from tests.support.tiny_models import SIZES, edit_json, edit_weights, write_model
from vllm_rocm.engine.startup import config_without_a_device
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.models.fallback import family
from vllm_rocm.models.fallback.family import Fallback

NO_PAD = {"pad_token_id": None}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2}
LACKING = {
    "olmo2": {},
    "cohere2": MIXED | {"logit_scale": 0.5},
    "starcoder2": {"sliding_window": 10, "tie_word_embeddings": True},
    "gpt_neox": {},
    "stablelm": {"use_qkv_bias": True},
    "granite": GRANITE,
    "smollm3": NO_PAD | {"no_rope_layers": [1, 0]},
    "olmoe": EXPERTS,
    "qwen2_moe": EXPERTS
    | WINDOWED
    | {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 64},
    "exaone4": MIXED,
    "phi": {},
    "glm4": NO_PAD,
}
# Between them: a scaled RoPE, caps on scores and logits, sinks, and experts with their own gate.
FORCED = {
    "llama": MODELS["rope-llama3"][1],
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gpt_oss": MODELS["gpt-oss"][1],
}


def operations_of(llm):
    return set(worker_of(llm).choices.summary())


def config_only(folder, model_type, **overrides):
    """Enough for a refusal, which comes before any weight is read."""
    sizes = {name: size for name, size in SIZES.items() if name != "head_dim"}
    config = transformers.AutoConfig.for_model(model_type, **sizes | overrides)
    config.save_pretrained(folder)
    return folder


def check_refusal(folder, message, **options):
    with pytest.raises(ValueError, match=message):
        config_without_a_device(EngineArgs(folder, **{"model_impl": "transformers"} | options))


@pytest.fixture
def changed_llama(tmp_path):
    """For tests that patch transformers' Llama, of which no verdict may be kept."""
    family._family.cache_clear()
    yield write_model(tmp_path)
    family._family.cache_clear()


@pytest.mark.parametrize("model_type", LACKING | FORCED)
def test_tokens_and_logprobs_match_transformers(model_type, tmp_path, monkeypatch):
    model = write_model(tmp_path, model_type, **(LACKING | FORCED)[model_type])
    options = {"model_impl": "transformers"} if model_type in FORCED else {}
    oracle, prompts = load_oracle(model), random_prompts(1, 15, 16, 33, 50)
    prompts.append(prompts[-1][:40])
    expected = [oracle_tokens(oracle, prompt, 20) for prompt in prompts]
    assert len({token for tokens in expected for token in tokens}) > 12
    check_every_schedule(model, prompts, expected, monkeypatch, **options)

    llm = start(model, max_num_batched_tokens=16, **options)
    assert isinstance(worker_of(llm).runner.model, Fallback)
    assert (model_type == "gpt_oss") == worker_of(llm).runner.model.WAITS_FOR_DEVICE
    assert ("experts" in operations_of(llm)) == (model_type in ("olmoe", "qwen2_moe"))
    (result,) = llm.generate([PROMPT], greedy(4, logprobs=0, prompt_logprobs=0), use_tqdm=False)
    ids = [*PROMPT, *result.outputs[0].token_ids]
    scores = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    ours = torch.tensor([each[token].logprob for each, token in zip(scores, ids[1:], strict=True)])
    theirs = oracle(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    torch.testing.assert_close(ours, theirs[range(len(ours)), ids[1:]], atol=1e-4, rtol=0)


def test_our_layers_do_the_work_and_one_line_says_whose_code_runs(tmp_path, caplog, monkeypatch):
    model = write_model(tmp_path, "olmo2")
    with caplog.at_level(logging.INFO, "vllm_rocm"):
        llm = start(model)
    (line,) = [each for each in caplog.messages if "transformers" in each and "runs" in each]
    assert line.startswith("Olmo2ForCausalLM runs through transformers' own code")
    assert {"linear", "rms_norm", "decode_attention", "prefill_attention"} <= operations_of(llm)
    expected = oracle_tokens(load_oracle(model), PROMPT, 4)
    monkeypatch.delattr(torch.nn.Linear, "forward")
    assert tokens_of(llm, [PROMPT], greedy(4)) == [expected]


@pytest.mark.parametrize("model_type", ["olmoe", "cohere2"])
def test_decode_steps_replay_in_graphs(model_type, tmp_path, monkeypatch):
    if DEVICE == "cpu":
        fake_graphs(monkeypatch)
    model, prompts = write_model(tmp_path, model_type, **LACKING[model_type]), random_prompts(5, 20)
    llm, oracle = start(model), load_oracle(model)
    before = worker_of(llm).runner.graphs.replays
    assert tokens_of(llm, prompts, greedy(8)) == [oracle_tokens(oracle, p, 8) for p in prompts]
    assert worker_of(llm).runner.graphs.replays >= before + 7


@pytest.mark.parametrize(
    "needs_the_host",
    [
        lambda x: x if x.isfinite().all() else -x,
        lambda x: x * torch.tensor([1.0], device=x.device),
        lambda x: x * torch.ones(1).to(x.device),
        lambda x: x[..., list(range(x.shape[-1]))],
    ],
)
def test_a_step_that_needs_the_host_runs_eagerly(needs_the_host, changed_llama, monkeypatch):
    if DEVICE == "cpu":
        fake_graphs(monkeypatch)
    mlp = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda m, x: needs_the_host(mlp(m, x)))
    llm = start(changed_llama, model_impl="transformers")
    assert not has_graphs(llm)
    expected = oracle_tokens(load_oracle(changed_llama), PROMPT, 4)
    assert tokens_of(llm, [PROMPT], greedy(4)) == [expected]


def test_fused_experts_load_as_separate_ones_do(tmp_path):
    model = write_model(tmp_path, "olmoe", **EXPERTS)
    separate, fused = first_logits(model), load_oracle(model).state_dict()

    def fuse(tensors):
        assert "model.layers.0.mlp.experts.0.gate_proj.weight" in tensors
        tensors.clear()
        tensors.update({name: tensor.clone() for name, tensor in fused.items()})

    edit_weights(model, fuse)
    torch.testing.assert_close(first_logits(model), separate, atol=1e-5, rtol=0)


def test_a_checkpoint_with_the_names_and_buffers_of_pythia_loads(tmp_path):
    model = write_model(tmp_path, "gpt_neox")
    expected = load_oracle(model)(torch.tensor([PROMPT])).logits[0, -1:]

    def as_published(tensors):
        assert "embed_out.weight" in tensors
        for name in ("bias", "masked_bias", "rotary_emb.inv_freq"):
            tensors[f"gpt_neox.layers.0.attention.{name}"] = torch.ones(2)

    edit_weights(model, as_published)
    torch.testing.assert_close(first_logits(model), expected, atol=1e-4, rtol=0)
    edit_weights(model, lambda tensors: tensors.pop("gpt_neox.final_layer_norm.bias"))
    with pytest.raises(ValueError, match=r"final_layer_norm\.bias is missing"):
        start(model)


def test_fp8_weights_give_the_logits_of_the_native_model(tmp_path):
    """On a CPU both widen them. A GPU rounds activations too, at other places in the two."""
    model = write_model(tmp_path, "mixtral", num_local_experts=2, num_hidden_layers=1)
    plain, native = first_logits(model), first_logits(model, quantization="fp8")
    ours = first_logits(model, quantization="fp8", model_impl="transformers")
    assert 1e-3 < (ours - plain).norm() < 2 * (native - plain).norm()
    assert (ours - native).norm() < (1e-3 if DEVICE == "cpu" else 2) * (native - plain).norm()


def test_an_fp8_checkpoint_with_experts_loads(tmp_path):
    narrow, wide = write_fp8_model(
        tmp_path, "fp8-block", "olmoe", num_experts=2, num_experts_per_tok=2
    )
    expected = load_oracle(wide)(torch.tensor([PROMPT])).logits[0, -1:]
    share = 1e-4 if DEVICE == "cpu" else 0.25  # a GPU rounds activations to three bits
    assert (first_logits(narrow) - expected).norm() < share * expected.norm()


def test_dummy_weights_run_in_16_bits_and_rotate_in_float32(tmp_path):
    folder = config_only(tmp_path, "qwen2_moe", **LACKING["qwen2_moe"])
    llm = start(folder, load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True)
    assert len(tokens_of(llm, [PROMPT], greedy(3))[0]) == 3
    frequencies = worker_of(llm).runner.model._halves._lm.model.rotary_emb.inv_freq
    torch.testing.assert_close(frequencies.cpu(), 1e4 ** -(torch.arange(8) / 8))


def test_it_drafts_and_is_drafted_for(tmp_path):
    model = write_model(tmp_path, "olmo2")
    llm = start(model, speculative_config={"model": str(model), "num_speculative_tokens": 2})
    assert tokens_of(llm, [PROMPT], greedy(9)) == [oracle_tokens(load_oracle(model), PROMPT, 9)]


def test_doctor_describes_it(tmp_path, capsys):
    folder = config_only(tmp_path, "olmoe", **EXPERTS)
    assert not main(["doctor", "--model", str(folder), "--arch", "gfx942"])
    assert "experts" in capsys.readouterr().out


LATENT = {"num_key_value_heads": 6, "head_dim": 64, "kv_lora_rank": 16, "q_lora_rank": 16}
LONG = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "original_max_position_embeddings": 24}


@pytest.mark.parametrize(
    ("model_type", "overrides", "name", "cause"),
    [
        ("mamba", {}, "MambaForCausalLM", "attention"),
        ("rwkv", {}, "RwkvForCausalLM", "attention"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "Lfm2ForCausalLM", "conv layers"),
        ("jamba", {"attn_layer_offset": 1}, "JambaForCausalLM", "attention"),
        ("llama4_text", {}, "Llama4ForCausalLM", "chunked_attention"),
        ("mpt", {}, "MptForCausalLM", "attention interface"),
        ("falcon", {"alibi": True}, "FalconForCausalLM", "attention"),
        ("doge", {}, "DogeForCausalLM", "mask or a position bias"),
        ("bert", {}, "BertLMHeadModel", "mask"),
        ("bart", {}, "BartForCausalLM", "encoder"),
        ("youtu", LATENT, "YoutuForCausalLM", "value heads"),
        ("olmo2", rope("dynamic", factor=2.0), "Olmo2ForCausalLM", "dynamic RoPE"),
        ("olmo2", rope("longrope", factor=2.0, **LONG), "Olmo2ForCausalLM", "longrope RoPE"),
        ("olmoe", EXPERTS | {"sliding_window": 20}, "OlmoeForCausalLM", "window of 20"),
    ],
)
def test_what_it_would_get_wrong_is_refused(model_type, overrides, name, cause, tmp_path):
    check_refusal(config_only(tmp_path, model_type, **overrides), f"^{name} cannot run.*{cause}")


def _by_index(x):
    """It changes nothing before the 8192nd token."""
    return x * (1 + torch.arange(x.shape[1], device=x.device) // 8192)[:, None]


@pytest.mark.parametrize(
    "mix", [lambda x: x + 0.1 * x.roll(1, dims=1), lambda x: x.cumsum(dim=1), _by_index]
)
def test_tokens_that_meet_outside_attention_are_found_without_a_list(
    mix, changed_llama, monkeypatch
):
    mlp = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda m, x: mix(mlp(m, x)))
    check_refusal(changed_llama, "outside attention")


def test_attention_that_is_not_ours_is_found_without_a_list(changed_llama, monkeypatch):
    eager, forward = modeling_llama.eager_attention_forward, modeling_llama.LlamaAttention.forward
    with monkeypatch.context() as patch:
        patch.setattr(
            modeling_llama,
            "eager_attention_forward",
            lambda module, query, *rest, **options: eager(module, query.tanh(), *rest, **options),
        )
        check_refusal(changed_llama, "computes something")
    monkeypatch.setattr(
        modeling_llama.LlamaAttention, "forward", lambda *x, **named: forward(*x, **named, top=99)
    )
    check_refusal(changed_llama, "takes `top`")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_impl": "vllm"}, "model_impl=vllm"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size can be 1"),
        ({"kv_cache_dtype": "fp8"}, "FP8 cache"),
    ],
)
def test_options_that_it_cannot_have_are_refused(options, cause, tmp_path):
    check_refusal(config_only(tmp_path, "olmo2"), f"Olmo2ForCausalLM.*{cause}", **options)


@pytest.mark.parametrize("name", ["Olmo2ForSequenceClassification", "Olmo2Model", "OwnForCausalLM"])
def test_only_the_causal_lm_of_the_model_type_runs(name, tmp_path):
    folder = config_only(tmp_path, "olmo2")
    (folder / "own.py").write_text("raise SystemExit")
    own = {"AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_json(folder / "config.json", architectures=[name], auto_map=own)
    check_refusal(folder, f"{name} is not supported", model_impl="auto", trust_remote_code=True)


def test_doctor_says_whose_code_runs(tmp_path, capsys):
    model = str(config_only(tmp_path, "llama"))
    for impl in ("auto", "transformers"):
        assert main(["doctor", model, "--arch=gfx942", f"--model-impl={impl}"]) == 0
        assert ("transformers' modeling code" in capsys.readouterr().out) == (impl != "auto")
