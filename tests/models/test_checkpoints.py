import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import (
    PROMPT,
    first_logits,
    greedy,
    load_oracle,
    oracle_tokens,
    start,
    tokens_of,
    worker_of,
)
from tests.support.tiny_models import build_model, edit_json, edit_weights, write_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("tied", "change", "shares"),
    [
        (False, lambda t: None, False),
        (True, lambda t: None, False),
        (True, lambda t: t.pop(HEAD), True),
        (True, lambda t: t.pop(EMBEDDING), True),
        (True, lambda t: t[HEAD].copy_(t[EMBEDDING]), True),
    ],
    ids=["untied", "tied-other-head", "tied-no-head", "tied-only-head", "tied-same-head"],
)
def test_tied_embeddings_match_transformers(folder, tied, change, shares):
    edit_json(folder / "config.json", tie_word_embeddings=tied)
    edit_weights(folder, change)
    llm = start(folder)
    assert tokens_of(llm, [PROMPT], greedy(8)) == [oracle_tokens(load_oracle(folder), PROMPT, 8)]
    model = worker_of(llm).runner.model
    assert (model.head is model.embedding) == shares


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(HEAD), f"{HEAD} is missing"),
        (lambda t: t.pop(UP), f"{UP} is missing"),
        (lambda t: t.update({"extra.bias": torch.ones(1)}), "extra.bias is unexpected"),
        (lambda t: t.update({UP: t[UP][:1]}), rf"{UP} has the shape \[1, 96\], not \[160, 96\]"),
        (lambda t: t.update({UP: t[UP].to(torch.float8_e4m3fn)}), f"{UP} has the type F8_E4M3"),
    ],
)
def test_a_faulty_tensor_is_an_error_that_names_it(folder, change, message):
    edit_weights(folder, change)
    with pytest.raises(ValueError, match=message):
        start(folder)


def test_a_cut_file_is_an_error_that_names_it(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is not a whole"):
        start(folder)


def test_shards_load_by_their_index_and_a_lost_one_is_named(tiny, tmp_path):
    write_model(tmp_path, shard_size="200KB")
    save_file({"tok_embeddings.weight": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    assert torch.equal(first_logits(tmp_path), first_logits(tiny))
    (lost := next(tmp_path.glob("model-00002-*"))).unlink()
    with pytest.raises(ValueError, match=lost.name):
        start(tmp_path)


def as_bin(folder, **options):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    torch.save(tensors | options.pop("more", {}), folder / "pytorch_model.bin", **options)
    return tensors


@pytest.mark.parametrize("zipped", [True, False])
def test_bin_files_load_whole_and_in_shards(tiny, folder, zipped):
    tensors = as_bin(folder, _use_new_zipfile_serialization=zipped)
    assert torch.equal(first_logits(folder), first_logits(tiny))
    (folder / "pytorch_model.bin").unlink()
    shard_of = {name: f"part-{index % 2}.bin" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        torch.save({n: t for n, t in tensors.items() if shard_of[n] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert torch.equal(first_logits(folder, load_format="pt"), first_logits(tiny))
    with pytest.raises(ValueError, match=r"no model\.safetensors"):
        start(folder, load_format="safetensors")


def test_a_bin_file_never_runs_code_and_a_cut_one_is_named(folder):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (str(folder / "config.json"), str(folder / "ran"))

    as_bin(folder, more={"payload": Payload()})
    with pytest.raises(ValueError, match="holds more than tensors"):
        start(folder)
    assert not (folder / "ran").exists()
    (weights := folder / "pytorch_model.bin").write_bytes(weights.read_bytes()[:-1000])
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is"):
        start(folder)


def test_names_may_lack_the_prefix_of_the_base_model(tmp_path):
    expected = first_logits(write_model(tmp_path, "opt"))

    def strip(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)

    edit_weights(tmp_path, strip)
    assert torch.equal(first_logits(tmp_path), expected)


def test_learned_positions_cannot_be_overrun(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with pytest.raises(ValueError, match="no embeddings for later positions"):
        start(write_model(tmp_path, "gpt2"), max_model_len=257)


def test_every_spelling_of_the_rope_settings_gives_the_same_logits(folder):
    config, scaling = folder / "config.json", {"rope_type": "linear", "factor": 2.0}
    unscaled = first_logits(folder)
    overridden = first_logits(folder, rope_scaling=scaling, hf_overrides={"rope_theta": 300.0})
    edit_json(config, rope_parameters=scaling | {"rope_theta": 300.0})
    new = first_logits(folder)
    keeps_theta = first_logits(folder, hf_overrides={"rope_scaling": scaling})
    edit_json(
        config, "rope_parameters", rope_theta=300.0, rope_scaling={"type": "linear", "factor": 2.0}
    )
    assert all(torch.equal(new, other) for other in (first_logits(folder), overridden, keeps_theta))
    edit_json(config, "rope_theta")
    assert not any(
        torch.allclose(new, other, atol=1e-3) for other in (first_logits(folder), unscaled)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM is not supported.*Qwen3"),
        (
            {"quantization_config": {"quant_method": "awq"}},
            "with awq.*fp8, compressed-tensors, quark",
        ),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 4}, "6 attention heads.*4 KV heads"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        start(folder)


def test_json_files_may_have_a_bom_and_crlf(tiny, folder):
    for name in ("config.json", "generation_config.json"):
        text = json.dumps(json.loads((folder / name).read_text()), indent=2)
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(first_logits(folder, tokenizer=tiny), first_logits(tiny))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_16_bit_types_are_within_twice_the_error_of_transformers(tiny, dtype):
    truth, theirs = (
        load_oracle(tiny, kind)(torch.tensor([PROMPT])).logits[:, -1]
        for kind in (torch.float32, dtype)
    )
    error = (first_logits(tiny, dtype=dtype) - truth).norm()
    assert 0.1 < error / (theirs - truth).norm() < 2


MEASURE_LOADING = """
import re, sys
from vllm_rocm import LLM
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
options = dict(dtype="float32", num_gpu_blocks_override=16, skip_tokenizer_init=True)
LLM(sys.argv[1], **options)
before = peak()
LLM(sys.argv[2], **options)
print(peak() - before)
"""


def test_loading_makes_no_second_copy_of_the_model(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    write_model(tmp_path, intermediate_size=32768, num_hidden_layers=16)
    grown = int(subprocess.check_output([sys.executable, "-c", MEASURE_LOADING, tiny, tmp_path]))
    assert 0.9 < grown / (tmp_path / "model.safetensors").stat().st_size < 1.4


def test_experts_may_be_stored_fused(tmp_path):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    expected = first_logits(write_model(tmp_path, "qwen3_moe", **sizes))
    save_file(build_model("qwen3_moe", **sizes).state_dict(), tmp_path / "model.safetensors")
    assert torch.equal(first_logits(tmp_path), expected)
