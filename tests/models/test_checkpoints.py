import json
import pickle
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
from tests.support.families import MODELS
from tests.support.tiny_models import build_model, edit_json, edit_weights, write_model
from vllm_rocm.engine.startup import config_without_a_device
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.weights.files import weight_files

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
            {"quantization_config": {"quant_method": "hqq"}},
            "with hqq.*fp8, compressed-tensors, quark",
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
    assert torch.equal(first_logits(folder), first_logits(tiny))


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


@pytest.mark.parametrize(
    "family", ["qwen3-moe", "mixtral", "granite-moe", "ernie-moe", "qwen3-next"]
)
def test_experts_may_be_stored_fused_as_transformers_holds_them(tmp_path, family):
    model_type, sizes = MODELS[family]
    expected = first_logits(write_model(tmp_path, model_type, **sizes))
    save_file(build_model(model_type, **sizes).state_dict(), tmp_path / "model.safetensors")
    assert torch.equal(first_logits(tmp_path), expected)


def test_saved_buffers_and_a_value_head_are_passed_over(tiny, folder):
    rotary = [f"model.layers.0.self_attn.rotary_emb.{name}_cached" for name in ("cos", "sin")]
    names = [*rotary, "model.rotary_emb.inv_freq", "model.position_ids", "v_head.summary.weight"]
    edit_weights(folder, lambda t: t.update({name: torch.ones(2) for name in names}))
    assert torch.equal(first_logits(folder), first_logits(tiny))


def shards(*numbers, of=2):
    return [f"model-{number:05}-of-{of:05}.safetensors" for number in numbers]


def weights_among(folder, names):
    for name in names:
        (folder / name).touch()
    return [path.name for path in weight_files(EngineArgs(folder))]


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        (shards(1, 2), ["consolidated.safetensors", "pytorch_model.bin"]),
        ([*shards(1, 2), "lm_head.safetensors"], ["model.fp16.safetensors"]),
        (["pytorch_model.bin"], ["consolidated.safetensors"]),
        (["pytorch_model-00001-of-00001.bin"], ["training_args.bin"]),
        (["a.safetensors", "b.safetensors"], ["adapter_model.safetensors", "._a.safetensors"]),
        (["consolidated.safetensors"], []),
    ],
)
def test_with_no_index_one_set_of_weights_is_chosen(tmp_path, chosen, others):
    assert weights_among(tmp_path, chosen + others) == chosen


@pytest.mark.parametrize("names", [shards(2), shards(1, 2) + shards(1, 2, 3, of=3)])
def test_shards_that_are_not_one_whole_set_are_named(tmp_path, names):
    with pytest.raises(ValueError, match=f"not one whole set: {names[0]}"):
        weights_among(tmp_path, names)


def test_the_config_may_name_the_weights(folder):
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert weights_among(folder, ["tuned.safetensors"]) == ["tuned.safetensors"]


def test_weights_in_another_format_are_named(folder):
    (folder / "model.safetensors").unlink()
    save_file({"tok_embeddings.weight": torch.ones(1)}, folder / "consolidated.safetensors")
    with pytest.raises(
        ValueError, match=r"consolidated\.safetensors are not named as transformers"
    ):
        start(folder)


@pytest.mark.parametrize("shard_of", [None, {}, [], {"a": 1}])
def test_an_index_that_lists_nothing_is_named(tmp_path, shard_of):
    index = {} if shard_of is None else {"weight_map": shard_of}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=r"index\.json needs a weight_map"):
        weights_among(tmp_path, [])


def config_of(folder, **options):
    return config_without_a_device(EngineArgs(folder, **options))


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("generation_config.json", "eos_token_id", "</s>"),
        ("generation_config.json", "eos_token_id", [1, "2"]),
        ("config.json", "eos_token_id", "1"),
        ("config.json", "num_key_value_heads", 0),
        ("config.json", "num_hidden_layers", 0),
        ("config.json", "max_position_embeddings", -1),
        ("config.json", "head_dim", -1),
        ("config.json", "rope_parameters", {"rope_type": "default", "rope_theta": None}),
        ("config.json", "architectures", "LlamaForCausalLM"),
        ("config.json", "model_type", None),
    ],
)
def test_a_bad_value_is_named_with_its_file(folder, file, name, value):
    edit_json(folder / file, **{name: value})
    with pytest.raises(
        ValueError, match=rf"(?s)/{file} cannot be used.*{name.removesuffix('parameters')}"
    ):
        config_of(folder)


def test_a_bad_sampling_default_gives_way_to_the_engines(folder):
    edit_json(folder / "generation_config.json", temperature="0.7", top_p=0, top_k=5)
    assert config_of(folder).model.sampling_defaults == {"top_k": 5}


def test_a_size_is_checked_only_where_the_family_reads_it(tiny, folder):
    edit_json(folder / "config.json", sliding_window=-1, n_inner=-1, moe_layer_end_index=None)
    assert config_of(folder).model.shape == config_of(tiny).model.shape
    edit_json(folder / "config.json", model_type="mistral", architectures=None)
    with pytest.raises(ValueError, match="sliding_window"):
        config_of(folder)


def test_an_empty_generation_config_is_passed_over_as_by_transformers(folder):
    (folder / "generation_config.json").write_text("")
    eos = load_oracle(folder).config.eos_token_id
    assert config_of(folder).model.eos_token_ids == (eos,)


def test_a_known_model_type_needs_no_class_of_its_own(folder):
    edit_json(folder / "config.json", auto_map={"AutoConfig": "lost.Config"})
    assert config_of(folder, trust_remote_code=True).model.architecture == "LlamaForCausalLM"


def test_a_broken_link_is_not_an_absent_file(folder):
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to("../blobs/lost")
    with pytest.raises(ValueError, match=r"generation_config\.json is .* a broken link"):
        config_of(folder)


@pytest.mark.parametrize("names", [None, ["LLaMAForCausalLM"], ["LlamaModel"]])
def test_the_model_type_tells_an_architecture_that_is_misspelt_or_missing(folder, names):
    edit_json(folder / "config.json", architectures=names)
    assert config_of(folder).model.architecture == "LlamaForCausalLM"


OWN_CONFIG = """
from transformers import PretrainedConfig

class OwnConfig(PretrainedConfig):
    model_type = "own"

    def __init__(self, depth=1, **values):
        super().__init__(**values)
        self.depth = depth

    @property
    def num_hidden_layers(self):
        return self.depth
"""


def test_a_config_class_of_the_models_own_runs_only_if_trusted(tiny, folder):
    (folder / "own.py").write_text(OWN_CONFIG)
    own = {"model_type": "own", "depth": 2, "auto_map": {"AutoConfig": "own.OwnConfig"}}
    edit_json(folder / "config.json", "num_hidden_layers", **own)
    with pytest.raises(ValueError, match="Set trust_remote_code"):
        config_of(folder)
    assert torch.equal(first_logits(folder, trust_remote_code=True), first_logits(tiny))
    drafts = {"model": str(folder), "num_speculative_tokens": 1}
    config = config_of(folder, trust_remote_code=True, speculative_config=drafts)
    assert config.draft.model.shape.num_layers == 2
    assert b"transformers_modules" not in pickle.dumps(config)  # which other ranks cannot import
