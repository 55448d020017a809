"""Checkpoints of integers, FP4 and MXFP8, on one rank."""

import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.support import packed_models as formats
from tests.support.engines import (
    assert_agrees,
    cache_scales,
    first_logits,
    load_oracle,
    logits_of,
    start,
    worker_of,
)
from tests.support.families import MODELS
from tests.support.packed_models import FORMATS, rewrite, write_gpt_oss, write_packed
from tests.support.tiny_models import edit_weights, write_model
from vllm_rocm import EngineArgs
from vllm_rocm.distributed.group import Group
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.kernels.cases import relative_error
from vllm_rocm.kernels.encodings.coded import to_int4
from vllm_rocm.kernels.encodings.packed import Packed
from vllm_rocm.loading.context import dialect_for, layer_context
from vllm_rocm.loading.loader import load_model, open_checkpoint
from vllm_rocm.platforms import rocm
from vllm_rocm.weights.identity import config_digest

PACKED = "VLLM_ROCM_PACKED_GEMM"
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def check(monkeypatch):
    """Widened on load, and packed. Returns the packed engine."""

    def check(narrow, wide, **options):
        oracle = load_oracle(wide)
        monkeypatch.setenv("VLLM_ROCM_FP8_ACTIVATIONS", "0")
        for stays_packed in ("0", "1"):
            monkeypatch.setenv(PACKED, stays_packed)
            assert_agrees(llm := start(narrow, **options), oracle)
        return llm

    return check


def config_for(model, arch="gfx942", **options):
    return resolve_config(EngineArgs(model, **options), rocm.for_arch(arch))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_dense_and_with_experts(name, check, tmp_path):
    narrow, wide = write_packed(tmp_path, *FORMATS[name], "qwen3_moe", mlp_only_layers=[0])
    llm = check(narrow, wide)
    assert worker_of(llm).weight_bytes < 1.5 * (narrow / "model.safetensors").stat().st_size
    # The config alone tells the same as the tensors, for routers and tables too.
    config = config_for(narrow)
    dialect, checkpoint = dialect_for(config), open_checkpoint(config)
    names = [n.removesuffix(".weight") for n in checkpoint.matching(r"(?<!norm)\.weight$")]
    assert [*map(dialect.encoding_of, names)] == [*map(checkpoint.encoding_of, names)]


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("name", ["awq-32", "compressed-nvfp4", "quark", "mxfp8"])
def test_a_card_holds_the_files_numbers(name, arch, tmp_path):
    narrow, wide = write_packed(tmp_path, *FORMATS[name])
    config = config_for(narrow, arch)
    checkpoint = open_checkpoint(config)
    ctx = layer_context(config, Group(), torch.device("cpu"), checkpoint)
    load_model(config.model, checkpoint, ctx)
    held = ctx.weights.targets[f"{UP}.weight"].view()
    assert held.encoding.fnuz == ((name, arch) == ("mxfp8", "gfx942"))
    expected = load_file(wide / "model.safetensors")[f"{UP}.weight"]
    torch.testing.assert_close(held.widened(), expected, atol=0, rtol=2**-22)


@pytest.mark.parametrize("layout", ["openai", "fused", "apart"])
def test_gpt_oss(layout, check, tmp_path):
    llm = check(*write_gpt_oss(tmp_path, layout))
    assert isinstance(worker_of(llm).runner.model.layers[0][3].experts.gate_up.value, Packed)


@pytest.mark.parametrize("ending", ["", ".weight"])
def test_quarks_stacks_of_experts(ending, check, tmp_path):
    narrow, wide = write_packed(tmp_path, *FORMATS["quark"], "qwen3_moe", num_hidden_layers=1)

    def stack(tensors):
        experts = "model.layers.0.mlp.experts"
        for kinds in (["gate", "up"], ["down"]):
            for scale in ("", "_scale"):
                rows = (
                    [tensors.pop(f"{experts}.{e}.{kind}_proj.weight{scale}") for kind in kinds]
                    for e in range(4)
                )
                name = f"{experts}.{'_'.join(kinds)}_proj{ending}{scale}"
                tensors[name] = torch.stack([torch.cat(each) for each in rows])

    edit_weights(narrow, stack)
    check(narrow, wide)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    "packers",
    [
        {"up_proj|k_proj": None, "": formats.packed},
        {"gate_proj": formats.nvfp4, "up_proj": formats.fp8, "": formats.packed},
        {r"experts\.2|o_proj": partial(formats.packed, bits=8, group=32), "": formats.packed},
        {"down_proj|q_proj": partial(formats.packed, shuffled=True), "": formats.fp8},
    ],
)
def test_the_tensors_decide_and_may_differ_within_a_fused_layer(
    packers, model_type, check, tmp_path
):
    check(*write_packed(tmp_path, FORMATS["compressed-4"][0], packers, model_type))


def test_fused_projections_may_differ_in_their_order_of_inputs(check, tmp_path):
    def pack(weight):
        formats.ORDERS.manual_seed(int(torch.randint(2**30, ())))
        return formats.gptq(weight, shuffled=True)

    check(*write_packed(tmp_path, formats.GPTQ, pack, "qwen3_moe", mlp_only_layers=[0]))


@pytest.mark.parametrize("name", ["awq", "gptq-desc-act", "compressed-nvfp4"])
@pytest.mark.parametrize("family", ["phi3", "bloom", "mixtral", "gemma4-experts"])
def test_other_layouts(name, family, check, tmp_path):
    model_type, sizes = MODELS[family]
    check(*write_packed(tmp_path, *FORMATS[name], model_type, **sizes))


@pytest.mark.parametrize("name", ["awq", "gptq-desc-act", "quark"])
def test_the_fallback(name, check, tmp_path):
    models = write_packed(tmp_path, *FORMATS[name], "qwen3_moe", mlp_only_layers=[0])
    llm = check(*models, model_impl="transformers")
    assert worker_of(llm).weight_bytes < 0.4 * (models[1] / "model.safetensors").stat().st_size


@pytest.mark.parametrize("name", ["awq", "compressed-4"])
def test_a_quantized_head_stays_packed_and_routers_and_embeddings_do_not(name, check, tmp_path):
    layers = r"_proj|lm_head|embed_tokens|\.gate\."
    llm = check(*write_packed(tmp_path, *FORMATS[name], "qwen3_moe", layers, num_experts=8))
    model = worker_of(llm).runner.model
    assert isinstance(model.head.weight, Packed)
    assert isinstance(model.embedding.weight, torch.Tensor)


@pytest.mark.parametrize("name", ["awq", "gptq-desc-act", "compressed-mixed"])
def test_an_fp8_cache_gets_the_scales_of_the_dequantized_model(name, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_FP8_ACTIVATIONS", "0")
    monkeypatch.setenv(PACKED, "1")
    models = write_packed(tmp_path, *FORMATS[name], num_hidden_layers=1)
    ours, theirs = (start(model, kv_cache_dtype="fp8") for model in models)
    assert cache_scales(worker_of(ours)) == cache_scales(worker_of(theirs))
    # Rounding to FP8 can turn on the last bit, so this is no closer than the cache is exact.
    expected = logits_of(theirs)
    assert relative_error(logits_of(ours), expected) < 0.1 * relative_error(
        first_logits(models[1]), expected
    )


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_int4_on_load_spares_the_router_and_both_tables(model_type, check, tmp_path):
    errors = []

    def round_them(tensors):
        for name in filter(re.compile(r"_proj(\.weight)?$").search, tensors):
            wide = tensors[name].mT if tensors[name].ndim == 3 else tensors[name]
            rounded = to_int4(wide.flatten(0, -2), 32).widened().view(wide.shape)
            errors.append(float((rounded - wide).norm() / wide.norm()))
            yield name, rounded.mT if wide.ndim == 3 else rounded

    sizes = formats.EXPERTS if model_type == "qwen3_moe" else {"num_local_experts": 4}
    plain, rounded = rewrite(write_model(tmp_path / "wide", model_type, **sizes), None, round_them)
    check(plain, rounded, quantization="int4")
    assert max(errors) == pytest.approx(0.086, abs=0.004)  # 16 steps, for 32 normal numbers


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "zero_point": True}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False}),
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_a_config_in_a_file_of_its_own(name, file, content, check, tmp_path):
    narrow, wide = write_packed(tmp_path, None, FORMATS[name][1])
    without = config_digest(EngineArgs(narrow))
    (narrow / file).write_text('{"of": "another tool"}')
    assert config_digest(EngineArgs(narrow)) == without
    (narrow / file).write_text(json.dumps(content))
    assert config_digest(EngineArgs(narrow)) != without
    check(narrow, wide)


def test_a_model_with_towers_and_pickled_weights(check, tmp_path):
    narrow, wide = write_packed(tmp_path, *FORMATS["gptq-desc-act"])
    tensors = load_file(narrow / "model.safetensors")
    wrapped = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    torch.save(wrapped | {"visual.fc.qweight": torch.ones(3)}, narrow / "pytorch_model.bin")
    check(narrow, wide, load_format="pt")


def test_spare_biases_must_be_zero(check, tmp_path):
    narrow, wide = write_packed(tmp_path, *FORMATS["gptq"])
    edit_weights(narrow, lambda t: t.update({f"{UP}.bias": torch.zeros(320)}))
    check(narrow, wide)
    edit_weights(narrow, lambda t: t[f"{UP}.bias"][5:6].fill_(0.01))
    with pytest.raises(ValueError, match=f"{UP}.bias is unexpected"):
        start(narrow)


@pytest.mark.parametrize(
    ("name", "ending", "change", "message"),
    [
        ("awq", "qzeros", None, "qzeros is missing"),
        ("awq", "qweight", lambda x: x[:, 1:], r"qweight has the shape \[192, 39\]"),
        ("awq", "qweight", lambda x: x.view(torch.int16), "qweight has the type I16, not I32"),
        ("awq", "scales", lambda x: x[0], "scales has the unexpected shape"),
        ("awq", "scales", lambda x: x / 0, "weight cannot be used: one of its scales"),
        ("awq", "weight", lambda _: torch.ones(320, 192), "qweight and "),
        ("gptq", "qzeros", lambda x: x[:, :30], r"qzeros has the shape \[2, 30\]"),  # 3 bits
        ("gptq", "qzeros", lambda x: x + 0x11111111, "qzeros has zeros other than 8"),
        ("gptq", "g_idx", lambda x: x.flip(0) * 0, "g_idx does not put 128 inputs"),
        ("gptq-desc-act", "g_idx", None, "g_idx is missing"),
        ("compressed-older", "weight_g_idx", None, "weight_g_idx is missing"),
        ("gptq", "g_idx", lambda x: x[1:], "g_idx has the shape"),
        ("compressed-4", "weight_scale", lambda x: x.repeat(1, 2), "weight_scale has 4 groups"),
        ("compressed-4", "weight_scale", lambda x: x[1:], "weight_scale has the shape"),
        ("compressed-4", "weight_packed", lambda x: x[:, :12], "weight_packed .* 4 or 8 bits"),
        ("compressed-4", "weight_shape", None, "weight_shape is missing"),
        ("compressed-4-asymmetric", "weight_zero_point", None, "weight_zero_point is missing"),
        ("compressed-4-asymmetric", "weight_zero_point", lambda x: x.T, "weight_zero_point has"),
        ("compressed-int8", "weight_scale", None, "weight_scale is missing"),
        ("compressed-nvfp4", "weight_global_scale", lambda x: x * 0, "weight cannot be used"),
        ("modelopt-nvfp4", "weight_scale_2", None, "weight_scale_2 is missing"),
        ("modelopt-nvfp4", "pre_quant_scale", lambda _: torch.ones(192), "pre_quant_scale is unex"),
        ("quark", "weight_scale", lambda x: x.float(), "weight_scale has the type F32"),
        ("quark", "weight_scale", lambda x: x | 255, "weight cannot be used"),
        ("quark", "weight_zero_point", lambda _: torch.ones(1), "weight_zero_point is unexpected"),
        ("quark", "input_rotation", lambda _: torch.eye(32), "input_rotation is unexpected"),
        ("mxfp8", "weight_scale_inv", lambda x: x[:, 1:], "weight_scale_inv has the shape"),
    ],
)
def test_a_faulty_tensor_is_an_error_that_names_it(name, ending, change, message, tmp_path):
    narrow, _ = write_packed(tmp_path, *FORMATS[name], layers=UP)

    def spoil(tensors):
        old = tensors.pop(f"{UP}.{ending}", None)
        tensors.update({f"{UP}.{ending}": change(old).contiguous()} if change else {})

    edit_weights(narrow, spoil)
    with pytest.raises(ValueError, match=f"{UP}.{message}"):
        start(narrow)
