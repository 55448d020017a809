"""Memory, kernels and loading follow from what each layer declares."""

import json
import shutil
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import (
    PROMPT,
    cache_scales,
    force_triton,
    greedy,
    load_oracle,
    logits_of,
    metric,
    oracle_tokens,
    random_prompts,
    start,
    tokens_of,
    worker_of,
)
from tests.support.families import MODELS
from tests.support.fp8_models import SIZES
from tests.support.int8_format import Int8Dialect
from tests.support.kernels import fp8_config
from tests.support.tiny_models import build_model, edit_json, edit_weights, write_model
from vllm_rocm import SamplingParams
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.kernels.cases import relative_error
from vllm_rocm.kernels.encodings.fp8 import quantize_blocks
from vllm_rocm.loading import context
from vllm_rocm.models.llama import Llama
from vllm_rocm.models.registry import FAMILIES
from vllm_rocm.sampling_params import BeamSearchParams
from vllm_rocm.weights.dialects.registry import DIALECTS


class Uneven(Llama):
    """Its middle layer has other heads, and no rotation."""

    def attention_options(self, hf, layer):
        return {"heads": 2, "kv_heads": 1, "head_size": 64, "rotation": None} if layer == 1 else {}


@pytest.fixture
def uneven(tmp_path, monkeypatch):
    """The folder, and transformers' model."""
    oracle = build_model(num_hidden_layers=3).eval()
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    other = build_model(num_hidden_layers=3, **heads).model.layers[1].self_attn

    def without_rotation(module, arguments, options):
        ones = torch.ones(*options["hidden_states"].shape[:2], 64)
        return arguments, options | {"position_embeddings": (ones, 0 * ones)}

    other.register_forward_pre_hook(without_rotation, with_kwargs=True)
    oracle.model.layers[1].self_attn = other
    write_model(tmp_path, num_hidden_layers=3)
    edit_weights(tmp_path, lambda tensors: tensors.update(deepcopy(oracle.state_dict())))
    monkeypatch.setitem(FAMILIES, "LlamaForCausalLM", Uneven)
    return tmp_path, oracle


def test_layers_with_different_heads_match_transformers_in_the_memory_that_they_need(uneven):
    (model, oracle), prompts = uneven, random_prompts(15, 16, 30, 50)
    block_bytes = 16 * 2 * 4 * (2 * 16 + 64 + 2 * 16)
    llm = start(
        model,
        num_gpu_blocks_override=None,
        kv_cache_memory_bytes=5 * block_bytes,
        max_num_batched_tokens=7,
    )
    worker = worker_of(llm)
    assert worker.pool.num_pages == 5
    assert sum(stack.nbytes for stack in worker.runner.cache.stacks) == (5 + 1) * block_bytes
    assert tokens_of(llm, prompts, greedy(20)) == [oracle_tokens(oracle, p, 20) for p in prompts]
    assert metric(llm, "num_preemptions") > 0


def test_forks_copy_the_blocks_of_every_kind_of_layer(uneven):
    (model, oracle), prompt = uneven, PROMPT[:21]
    llm = start(model)
    params = SamplingParams(n=3, top_k=1, max_tokens=6, ignore_eos=True)
    samples = llm.generate([prompt], params, use_tqdm=False)[0].outputs
    assert [each.token_ids for each in samples] == [oracle_tokens(oracle, prompt, 6)] * 3
    params = BeamSearchParams(beam_width=3, max_tokens=6, ignore_eos=True)
    for beam in llm.beam_search([{"prompt_token_ids": prompt}], params)[0].sequences:
        tokens = torch.tensor(beam.tokens)
        logprobs = oracle(tokens[None]).logits[0, 20:-1].log_softmax(-1).detach()
        total = float(logprobs.gather(1, tokens[21:, None]).sum())
        assert beam.cum_logprob == pytest.approx(total, abs=1e-3)


def test_each_kind_of_layer_gets_its_own_kernels_and_check(uneven, monkeypatch, capsys):
    model, oracle = uneven
    assert main(["doctor", str(model), "--arch=gfx942", "--json"]) == 0
    chosen = {row["site"]: row["chosen"] for row in json.loads(capsys.readouterr().out)["kernels"]}
    assert chosen["decode_attention 2x1x64 rows 1-16"] == "native"
    assert chosen["decode_attention 6x2x16 rows 1-16"] == "triton"

    force_triton(monkeypatch, "ROPE")
    options = ["--dtype=float32", "--num-gpu-blocks-override=8", "--prompt=the fox", "--json"]
    assert main(["doctor", str(model), *options]) == 0
    rows = json.loads(capsys.readouterr().out)["kernels"]
    checked = {row["site"] for row in rows if row["verdicts"].get("triton", {}).get("error", 1) < 1}
    assert checked >= {"rope_and_cache 2x1x64", "rope_and_cache 6x2x16"}
    expected = oracle(torch.tensor([[*PROMPT, 7]])).logits[0, -2:]
    torch.testing.assert_close(logits_of(start(model), 2), expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow
def test_layers_with_different_heads_share_a_prefix(uneven, monkeypatch):
    force_triton(monkeypatch, "DECODE_ATTN")
    monkeypatch.setenv("VLLM_ROCM_SHARED_PREFIX_ATTN", "1")
    llm, params = start(uneven[0]), SamplingParams(n=2, top_k=1, max_tokens=3, ignore_eos=True)
    samples = llm.generate([PROMPT], params, use_tqdm=False)[0].outputs
    assert [each.token_ids for each in samples] == [oracle_tokens(uneven[1], PROMPT, 3)] * 2
    assert worker_of(llm).runner.steps_sharing_prefixes > 0


@pytest.mark.parametrize(
    ("name", "options", "activations"),
    [
        ("llama-biased-tied", {}, ""),
        ("qwen3-moe", {"kv_cache_dtype": "fp8"}, ""),
        ("qwen3-moe", {"quantization": "fp8"}, "0"),
        ("qwen3-moe", {"quantization": "fp8"}, "1"),
    ],
)
def test_a_running_engine_takes_other_weights_by_name(
    name, options, activations, tmp_path, monkeypatch
):
    def change(tensors):
        for key, tensor in tensors.items():
            tensor.copy_(tensor.flip(0) * (4 if "v_proj" in key else 1))

    monkeypatch.setenv("VLLM_ROCM_FP8_ACTIVATIONS", activations)
    options = options | {"enforce_eager": "kv_cache_dtype" in options}  # graphs hold its scales
    first = write_model(tmp_path / "first", MODELS[name][0], **SIZES | MODELS[name][1])
    edit_weights(second := shutil.copytree(first, tmp_path / "second"), change)
    llm, fresh = start(first, **options), start(second, **options)
    before, table = logits_of(llm, 3), worker_of(llm).weights
    for key, tensor in load_file(second / "model.safetensors").items():
        table.load(key, tensor)
    table.finish()
    assert llm.reset_prefix_cache()
    assert cache_scales(worker_of(llm)) == cache_scales(worker_of(fresh))
    assert torch.equal(after := logits_of(llm, 3), logits_of(fresh, 3))
    assert not torch.allclose(after, before, atol=0.1)


@pytest.mark.parametrize(("blockwise", "block_rows"), [(True, 128), (False, 1)])
def test_the_table_takes_fp8_with_any_scales(blockwise, block_rows, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_FP8_ACTIVATIONS", "1")
    llm = start(write_model(tmp_path, **SIZES), quantization="fp8")
    table, name = worker_of(llm).weights, "model.layers.0.mlp.down_proj.weight"
    rows, columns = table.targets[name].shape
    wide = torch.randn(rows, columns) * torch.linspace(1, 50, rows)[:, None]
    table.load(name, quantize_blocks(wide, block_rows, fp8_config(blockwise)))
    assert relative_error(table.targets[name].view().widened().cpu(), wide) < 2**-4


def test_a_layer_never_turns_by_the_angles_of_another_head_size(tmp_path, monkeypatch):
    sizes = {"heads": 12, "kv_heads": 4, "head_size": 8}
    monkeypatch.setattr(Llama, "attention_options", lambda _, hf, layer: sizes)
    with pytest.raises(AssertionError, match="another Rotary"):
        tokens_of(start(write_model(tmp_path)), [PROMPT], greedy(1))


def test_the_table_refuses_a_wrong_name_or_shape(llm):
    with pytest.raises(ValueError, match="nonsense is unexpected"):
        worker_of(llm).weights.load("nonsense", torch.ones(96))
    with pytest.raises(ValueError, match=r"has the shape \[1\], not \[96\]"):
        worker_of(llm).weights.load("model.norm.weight", torch.ones(1))


@pytest.mark.parametrize("widened", [False, True])
def test_a_new_weight_format_runs_before_it_has_kernels(widened, tmp_path, monkeypatch):
    def quantize(tensors, *, keep_wide):
        for key in [key for key in tensors if key.endswith("proj.weight")]:
            scales = tensors[key].abs().amax(dim=1, keepdim=True) / 127
            values = (tensors[key] / scales).round().to(torch.int8)
            tensors |= (
                {key: values * scales} if keep_wide else {key: values, f"{key}_scale": scales}
            )

    wide = write_model(tmp_path / "wide", "qwen3_moe", **MODELS["qwen3-moe"][1])
    narrow = shutil.copytree(wide, tmp_path / "narrow")
    for folder in (wide, narrow):
        edit_weights(folder, lambda t, f=folder: quantize(t, keep_wide=f is wide))
    edit_json(narrow / "config.json", quantization_config={"quant_method": "int8"})
    monkeypatch.setitem(DIALECTS, "int8", Int8Dialect)
    monkeypatch.setattr(context, "widens_on_load", lambda *_: widened)
    llm = start(narrow)
    used = worker_of(llm).choices.summary()
    assert [used.get("int8_linear"), used.get("int8_experts")] == [None if widened else "torch"] * 2
    expected = load_oracle(wide)(torch.tensor([[*PROMPT, 7]])).logits[0, -2:]
    torch.testing.assert_close(logits_of(llm, 2), expected, atol=1e-4, rtol=0)
    assert len(tokens_of(start(narrow, load_format="dummy"), [PROMPT], greedy(2))[0]) == 2
