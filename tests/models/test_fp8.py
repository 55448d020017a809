import json

import pytest
import torch

from tests.support.engines import (
    PROMPT,
    first_logits,
    force_triton,
    load_oracle,
    logits_of,
    start,
    worker_of,
)
from tests.support.fp8_models import DIALECTS, SIZES, write_fp8_model
from tests.support.tiny_models import edit_json, edit_weights, write_model
from vllm_rocm import EngineArgs
from vllm_rocm.distributed.group import Group
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.kernels.cases import TOLERANCE, relative_error
from vllm_rocm.kernels.encodings.fp8 import FN, FNUZ, Scaled
from vllm_rocm.loading.context import layer_context
from vllm_rocm.loading.loader import load_model, open_checkpoint
from vllm_rocm.platforms import rocm

ACTIVATIONS = "VLLM_ROCM_FP8_ACTIVATIONS"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 192}
UP = "model.layers.1.mlp.up_proj.weight"


def truth(model, steps=1):
    with torch.no_grad():
        return load_oracle(model)(torch.tensor([PROMPT + [7] * (steps - 1)])).logits[0, -steps:]


def mlp_of(llm, layer=1):
    return worker_of(llm).runner.model.layers[layer][3]


@pytest.fixture(scope="module")
def blockwise(tmp_path_factory):
    return write_fp8_model(tmp_path_factory.mktemp("blockwise"), "fp8-block")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_logits_of_its_dequantized_weights(dialect, tmp_path, monkeypatch):
    narrow, wide = write_fp8_model(tmp_path, dialect)
    monkeypatch.setenv(ACTIVATIONS, "0")
    torch.testing.assert_close(first_logits(narrow), truth(wide), atol=1e-4, rtol=0)
    monkeypatch.setenv(ACTIVATIONS, "1")
    assert 1e-3 < relative_error(first_logits(narrow), truth(wide)) < 0.3


@pytest.mark.parametrize(
    ("model_type", "dialect", "sizes"),
    [
        ("llama", "quark-channel", {}),
        ("qwen3_moe", "fp8-block", EXPERTS),
    ],
)
@pytest.mark.slow
def test_weights_stay_one_byte_and_are_widened_in_the_triton_gemms(
    model_type, dialect, sizes, tmp_path, monkeypatch
):
    force_triton(monkeypatch, "FP8_GEMM", "MOE")
    monkeypatch.setenv(ACTIVATIONS, "0")
    narrow, wide = write_fp8_model(tmp_path, dialect, model_type, num_hidden_layers=1, **sizes)
    llm = start(narrow, max_num_batched_tokens=16)
    chosen = worker_of(llm).choices.summary()
    assert chosen["fp8_linear"] == chosen.get("fp8_experts", "triton") == "triton"
    assert ("fp8_experts" in chosen) == bool(sizes)
    assert worker_of(llm).weight_bytes < 0.5 * (wide / "model.safetensors").stat().st_size
    torch.testing.assert_close(logits_of(llm, 2)[-2:], truth(wide, 2), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "dialect", "sizes"),
    [("mixtral", "quark-tensor", {"num_local_experts": 2}), ("bloom", "compressed-block", {})],
)
def test_scales_follow_their_rows_into_other_layouts(
    model_type, dialect, sizes, tmp_path, monkeypatch
):
    monkeypatch.setenv(ACTIVATIONS, "0")
    narrow, wide = write_fp8_model(tmp_path, dialect, model_type, **sizes)
    torch.testing.assert_close(first_logits(narrow), truth(wide), atol=1e-4, rtol=0)


def test_quantizing_on_load_spares_the_router_and_the_head(tmp_path, monkeypatch):
    monkeypatch.setenv(ACTIVATIONS, "1")
    model = write_model(tmp_path, "qwen3_moe", **SIZES | EXPERTS)
    llm = start(model, quantization="fp8")
    assert mlp_of(llm).experts.down.value.scales.shape == (4, 3, 2)
    assert mlp_of(llm)._router.weight.value.dtype == worker_of(llm).runner.model.head.weight.dtype
    assert 1e-3 < relative_error(logits_of(llm), truth(model)) < 0.3


def test_ptpc_gives_each_channel_a_scale_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv(ACTIVATIONS, "1")
    model = write_model(tmp_path, "qwen3_moe", **SIZES | EXPERTS)
    llm = start(model, quantization="ptpc_fp8")
    weight = mlp_of(llm).experts.down.value
    assert weight.scales.shape == (*weight.values.shape[:2], 1)
    assert (weight.values.float().abs().amax(-1) == torch.finfo(FN).max).all()
    assert 1e-3 < relative_error(logits_of(llm), truth(model)) < 0.3


@pytest.mark.parametrize(
    ("dialect", "config"),
    [
        ("fp8-block", {"modules_to_not_convert": ["model.layers.1.mlp"]}),
        ("fp8-block", {"modules_to_not_convert": ["layers.1.mlp", "mlp.gate"]}),
        (
            "fp8-tensor",
            {"ignored_layers": [f"model.layers.1.mlp.{p}_proj" for p in ("gate", "up", "down")]},
        ),
        ("fp8-tensor", {"ignored_layers": ["model.layers.1.mlp.gate_up_proj", "1.mlp.down_proj"]}),
        ("compressed-channel", {"ignore": ["lm_head", r"re:.*\.1\.mlp\..*"]}),
        ("quark-channel", {"exclude": ["*.1.mlp.*"]}),
        ("fp8-block", {"modules_to_not_convert": ["a.name.of.another.convention"]}),
    ],
)
def test_a_skipped_layer_stays_wide(dialect, config, tmp_path, monkeypatch):
    narrow, wide = write_fp8_model(tmp_path, dialect, keep=r"1\.mlp", config=config)
    monkeypatch.setenv(ACTIVATIONS, "0")
    torch.testing.assert_close(first_logits(narrow), truth(wide), atol=1e-4, rtol=0)
    monkeypatch.setenv(ACTIVATIONS, "1")
    # Dummy weights have only the list to go by.
    for load_format in ["auto"] if "convention" in str(config) else ["auto", "dummy"]:
        llm = start(narrow, load_format=load_format)
        mlps = (mlp_of(llm, 0), mlp_of(llm, 1))
        kinds = [
            isinstance(part.weight.value, Scaled) for m in mlps for part in (m.gate_up, m.down)
        ]
        assert kinds == [True, True, False, False]


def test_a_fused_layer_may_be_only_partly_fp8(tmp_path, monkeypatch):
    monkeypatch.setenv(ACTIVATIONS, "0")
    narrow, wide = write_fp8_model(tmp_path, "fp8-block", keep="k_proj")
    torch.testing.assert_close(first_logits(narrow), truth(wide), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{UP}_scale_inv"), f"{UP} is FP8, but has no"),
        (lambda t: t.update({f"{UP}_scale_inv": torch.ones(2, 3)}), r"\[2, 3\], not \[3, 3\]"),
        (lambda t: t[f"{UP}_scale_inv"].fill_(torch.nan), "not finite"),
        (lambda t: t.update({UP: t[UP].float()}), f"{UP}_scale_inv is unexpected"),
        (lambda t: t.update({UP: t[UP].float().to(torch.float8_e5m2)}), "F8_E5M2"),
    ],
)
def test_a_faulty_scale_is_an_error_that_names_it(change, message, tmp_path):
    narrow, _ = write_fp8_model(tmp_path, "fp8-block")
    edit_weights(narrow, change)
    with pytest.raises(ValueError, match=message):
        start(narrow)


@pytest.mark.parametrize(
    ("stored", "asked", "message"),
    [
        (None, "gguf", "one of fp8, compressed-tensors, quark"),
        (None, "quark", "the checkpoint is not quantized"),
        ({"quant_method": "fp8"}, "quark", "the checkpoint's is fp8"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, None, "size of an FP8 block"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, None, "FP8 format"),
        ({"quant_method": "fp8", "ignored_layers": ["re:("]}, None, "pattern"),
        ({"quant_method": "quark"}, None, "global_quant_config"),
    ],
)
def test_a_quantization_that_would_run_wrongly_is_refused(tiny, stored, asked, message):
    with pytest.raises(ValueError, match=message):
        start(tiny, quantization=asked, hf_overrides={"quantization_config": stored})


def load_as(arch, model, **options):
    """The weights as that card would hold them."""
    args = EngineArgs(model, **options)
    config = resolve_config(args, rocm.for_arch(arch))
    checkpoint = open_checkpoint(config)
    ctx = layer_context(config, Group(), torch.device("cpu"), checkpoint)
    return load_model(config.model, checkpoint, ctx)


def test_the_format_follows_the_card_and_the_numbers_do_not(blockwise):
    mlps = {arch: load_as(arch, blockwise[0]).layers[0][3] for arch in rocm.CARDS}
    for arch, mlp in mlps.items():
        assert mlp.down.weight.value.values.dtype == (FNUZ if arch == "gfx942" else FN)
        assert torch.equal(
            mlp.down.weight.value.widened(), mlps["gfx950"].down.weight.value.widened()
        )
        assert bool(mlp.gate_up.input_form) == (arch in ("gfx942", "gfx950", "gfx1201"))
    on_load = load_as("gfx942", blockwise[1], quantization="fp8").layers[0][3].down.weight.value
    assert (on_load.values.dtype, on_load.values.float().abs().max()) == (FNUZ, 240)


@pytest.mark.parametrize(
    ("flag", "weight_of"),
    [
        ("MOE_PADDING", lambda model: model.layers[0][3].experts.gate_up.value.values),
        ("FP8_PADDING", lambda model: model.layers[0][1].qkv.weight.value.values),
    ],
)
def test_padding_is_on_for_amd_and_changes_no_result_and_no_shape(
    flag, weight_of, tmp_path, monkeypatch
):
    sizes = EXPERTS | {"hidden_size": 512, "num_hidden_layers": 1}
    narrow, _ = write_fp8_model(tmp_path, "fp8-block", "qwen3_moe", **sizes)
    assert weight_of(load_as("gfx90a", narrow)).stride(-2) == 768
    monkeypatch.setenv(ACTIVATIONS, "1")
    results = []
    for value, pitch in (("0", 512), ("1", 768)):
        monkeypatch.setenv(f"VLLM_{flag}", value)
        llm = start(narrow, enforce_eager=True)
        weight = weight_of(worker_of(llm).runner.model)
        assert (weight.shape[-1], weight.stride(-2)) == (512, pitch)
        results.append(logits_of(llm, 2))
    assert torch.equal(*results)


def test_plain_weights_are_padded_on_rdna_3_with_the_same_logits(tmp_path, monkeypatch):
    def pitches(model):
        weights = (model.layers[0][1].qkv.weight.value, model.head.weight)
        return {weight.stride(0) * weight.itemsize for weight in weights}

    folder = write_model(tmp_path, hidden_size=1024, num_attention_heads=4, num_hidden_layers=1)
    assert [pitches(load_as(arch, folder)) for arch in ("gfx1151", "gfx942")] == [{2176}, {2048}]
    results = []
    for value, pitch in (("0", 2048), ("1", 2176)):
        monkeypatch.setenv("VLLM_ROCM_LINEAR_PADDING", value)
        llm = start(folder, dtype="float16")
        assert pitches(worker_of(llm).runner.model) == {pitch}
        results.append(logits_of(llm, 2))
    assert relative_error(*results) <= TOLERANCE["float16"]


def test_an_fp8_cache_holds_twice_the_tokens(tiny):
    options = {"dtype": "float16", "num_gpu_blocks_override": None, "kv_cache_memory_bytes": 2**20}
    plain, narrow = (start(tiny, kv_cache_dtype=kind, **options) for kind in ("auto", "fp8"))
    assert worker_of(narrow).pool.num_pages == 2 * worker_of(plain).pool.num_pages
    assert 1e-3 < relative_error(logits_of(narrow, 3), logits_of(plain, 3)) < 0.2


def test_the_doctor_plans_fp8_for_a_card_and_follows_a_prompt(blockwise, capsys, monkeypatch):
    assert main(["doctor", str(blockwise[0]), "--arch", "gfx942", "--kv-cache-dtype", "fp8"]) == 0
    printed = capsys.readouterr().out
    assert "FP8 weights in e4m3fnuz" in printed
    assert "KV cache in float8_e4m3fnuz" in printed
    monkeypatch.setenv(ACTIVATIONS, "1")
    assert (
        main(["doctor", str(blockwise[0]), "--prompt", "the quick", "--kv-cache-dtype", "fp8"]) == 0
    )
    assert "calls match their references" in capsys.readouterr().out


def test_a_config_may_quantize_only_the_cache(tmp_path):
    expected = first_logits(write_model(tmp_path))
    only_cache = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    edit_json(tmp_path / "config.json", quantization_config=only_cache)
    assert torch.equal(first_logits(tmp_path), expected)


def test_zero_points_attention_groups_and_the_older_key_are_taken(tmp_path, monkeypatch):
    monkeypatch.setenv(ACTIVATIONS, "0")
    narrow, wide = write_fp8_model(tmp_path, "compressed-channel")
    stored = json.loads((narrow / "config.json").read_text())["quantization_config"]
    stored["config_groups"]["attention"] = {"targets": ["LlamaAttention"], "weights": None}
    edit_json(narrow / "config.json", "quantization_config", compression_config=stored)
    edit_weights(narrow, lambda t: t.update({f"{UP}_zero_point": torch.zeros(384, 1).to(FN)}))
    torch.testing.assert_close(first_logits(narrow), truth(wide), atol=1e-4, rtol=0)
    edit_weights(narrow, lambda t: t[f"{UP}_zero_point"].fill_(1))
    with pytest.raises(ValueError, match="zero_point is unexpected"):
        start(narrow)


def test_qwen3_vls_experts_are_fused_with_their_inputs_first(tmp_path, monkeypatch):
    def fuse(tensors):
        for name in [n for n in tensors if ".experts.0.down_proj.weight" in n]:
            owner, ending = name.split(".0.down_proj.weight")
            for fused in ("gate_up", "down"):
                names = (f"{owner}.{{}}.{kind}_proj.weight{ending}" for kind in fused.split("_"))
                stacks = [torch.stack([tensors.pop(n.format(e)) for e in range(4)]) for n in names]
                tensors[f"{owner}.{fused}_proj{ending}"] = torch.cat(stacks, 1).mT.contiguous()

    monkeypatch.setenv(ACTIVATIONS, "0")
    sizes = EXPERTS | {"moe_intermediate_size": 256}
    narrow, wide = write_fp8_model(tmp_path, "fp8-block", "qwen3_moe", **sizes)
    edit_weights(narrow, fuse)
    torch.testing.assert_close(first_logits(narrow), truth(wide), atol=1e-4, rtol=0)


def test_a_transposed_fp8_weight_is_refused(tmp_path):
    with pytest.raises(ValueError, match="stored transposed"):
        start(write_fp8_model(tmp_path, "fp8-block", "gpt2")[0])
