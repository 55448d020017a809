"""The engine on the native kernels: its flags, its fallback and its doctor."""

import json
import math
from functools import partial, wraps

import pytest
import torch

from tests.support.engines import (
    DEVICE,
    choices_of,
    greedy,
    logits_of,
    random_prompts,
    record_logits,
    tokens_of,
    worker_of,
)
from tests.support.native_engine import ATTENTION, GEMM, PROMPTS, half, spoil_attention
from tests.support.packed_models import GPTQ, gptq, write_packed
from tests.support.tiny_models import write_model
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.kernels.native import skinny_folded
from vllm_rocm.kernels.native.builder import BuildError
from vllm_rocm.kernels.native.library import Library
from vllm_rocm.kernels.triton import gemm
from vllm_rocm.loading import context
from vllm_rocm.platforms import native
from vllm_rocm.tuning import selector

pytestmark = pytest.mark.usefixtures("native_device")
# Without the limit, its check would take a whole GPU from the tests that run beside it.
DOCTOR = ["doctor", "--dtype=half", "--num-gpu-blocks-override=128", "--prompt=the fox", "--json"]


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], Library.launch
    monkeypatch.setattr(
        Library, "launch", lambda lib, name, *rest: seen.append(name) or launch(lib, name, *rest)
    )
    return seen


@pytest.mark.parametrize(
    ("flag", "entry_points"),
    [(ATTENTION, {"paged_attention"}), (GEMM, {"skinny_stream", "skinny_matrix"})],
)
def test_a_flag_changes_the_kernel_that_runs_and_the_logits_only_by_rounding(
    model, monkeypatch, launches, flag, entry_points
):
    monkeypatch.setattr(selector, "CLEARLY_FASTER", math.inf)  # so that each default runs
    logits = []
    for value in "01":
        monkeypatch.setenv(flag, value)
        llm = half(model, enforce_eager=True)
        logits.append(record_logits(worker_of(llm)))
        launches.clear()
        for prompts in (PROMPTS[:1], random_prompts(*[3] * 6)):
            tokens_of(llm, prompts, greedy(4, allowed_token_ids=[7]))
        assert entry_points & set(launches) == (entry_points if value == "1" else set())
    off, on = (torch.cat(steps) for steps in logits)
    assert (off - on).norm() / off.norm() < 4e-3


@pytest.mark.parametrize(
    ("family", "quantization", "activation"),
    [("qwen2", None, "silu"), ("llama", "fp8", "silu"), ("llama", None, "gelu_pytorch_tanh")],
)
def test_one_token_runs_folded_gemms_and_the_logits_change_only_by_rounding(
    tmp_path, monkeypatch, launches, family, quantization, activation
):
    sizes = {"hidden_size": 48, "intermediate_size": 48}
    model, logits = write_model(tmp_path, family, hidden_act=activation, **sizes), []
    monkeypatch.setenv(ATTENTION, "0")
    monkeypatch.setenv("VLLM_ROCM_FP8_ACTIVATIONS", "0")
    monkeypatch.setattr(context, "widens_on_load", lambda *_: False)
    for value in "01":
        monkeypatch.setenv(GEMM, "0")
        monkeypatch.setenv("VLLM_ROCM_FOLDED_GEMM", value)
        llm = half(model, enforce_eager=True, quantization=quantization)
        launches.clear()
        logits.append(logits_of(llm, 3))
        # The prompt's last feed-forward block, and then two GEMMs in each layer of two steps.
        assert launches.count("skinny_folded") == int(value) * (1 + 2 * 2 * 2)
        assert ("skinny_fp8_stream" in launches) == (value == "1" and quantization == "fp8")
    assert (logits[0] - logits[1]).norm() / logits[0].norm() < 4e-3


def test_a_lone_token_of_an_fp8_model_is_quantized_only_if_the_flag_asks(
    model, monkeypatch, launches
):
    for flag in (ATTENTION, GEMM):
        monkeypatch.setenv(flag, "0")
    monkeypatch.setenv("VLLM_ROCM_FOLDED_GEMM", "1")
    monkeypatch.setattr(context, "widens_on_load", lambda *_: False)
    logits = {}
    for value in ("0", "", "1"):
        monkeypatch.setenv("VLLM_ROCM_FP8_ACTIVATIONS", value)
        llm = half(model, enforce_eager=True, quantization="fp8")
        assert bool(worker_of(llm).runner.model.layers[0][3].down.input_form) == (value != "0")
        steps = record_logits(worker_of(llm))
        launches.clear()
        tokens_of(llm, [[5]], greedy(4, allowed_token_ids=[7]))
        assert ("skinny_folded" in launches) == (value != "1")
        logits[value] = torch.cat(steps)
    assert torch.equal(logits[""], logits["0"])
    assert not torch.equal(logits["1"], logits["0"])


def test_a_tuning_file_that_lacks_the_folded_gemm_still_pins_the_others(
    model, tmp_path, monkeypatch
):
    first = choices_of(half(model))
    assert first.summary()["folded_linear"] == "native"
    chosen = {str(s): "torch" for s in first.by_site if s.rows[0] < 17 and "fold" not in str(s)}
    (pin := tmp_path / "pin").write_text(json.dumps({"format_version": 1, "chosen": chosen}))
    monkeypatch.setenv("VLLM_ROCM_TUNING_FILE", str(pin))
    monkeypatch.setenv("VLLM_ROCM_TRITON_GEMM", "1")
    after = choices_of(half(model)).summary()
    assert (after["linear"], after["folded_linear"]) == ("torch", "torch")


def test_the_doctor_sees_a_wrong_residual_stream(model, monkeypatch, capsys):
    def wrong(x, weight, bias, norm, gated, *, library, right=skinny_folded.folded_linear):
        out = right(x, weight, bias, norm, gated, library=library)
        if norm.residual is not None and bias is None:  # the first-start check gives a bias
            norm.stream.neg_()
        return out

    monkeypatch.setattr(skinny_folded, "folded_linear", wrong)
    assert main([*DOCTOR, "--model", str(model)]) == 1
    parted = json.loads(capsys.readouterr().out)["comparison"]["first_beyond_tolerance"]
    assert parted["operation"] == "folded_linear"


def test_the_triton_gemm_serves_17_to_64_tokens_if_its_flag_allows(model, monkeypatch):
    sizes, logits, linear = [], [], gemm.linear
    counted = wraps(linear)(lambda x, *a, **k: sizes.append(len(x)) or linear(x, *a, **k))
    monkeypatch.setattr(gemm, "linear", counted)
    for flag in (ATTENTION, GEMM):
        monkeypatch.setenv(flag, "0")
    for value in "01":
        monkeypatch.setenv("VLLM_ROCM_TRITON_GEMM", value)
        llm = half(model, enforce_eager=True)
        logits.append(record_logits(worker_of(llm)))
        sizes.clear()
        for prompt in random_prompts(16, 17, 64, 65):
            tokens_of(llm, [prompt], greedy(1))
        assert set(sizes) == ({17, 64} if value == "1" else set())
    off, on = (torch.cat(steps) for steps in logits)
    assert (off - on).norm() / off.norm() < 4e-3


def test_without_a_compiler_the_other_kernels_run_and_the_log_says_so(
    model, verdicts, monkeypatch, caplog
):
    def no_compiler(device, env):
        raise BuildError("no GPU compiler (hipcc or nvcc) was found")

    monkeypatch.setattr(native, "load", no_compiler)
    assert choices_of(half(model)).summary()["decode_attention"] == (
        "torch" if DEVICE == "cpu" else "triton"
    )
    assert "stand in for the native kernels: no GPU compiler" in caplog.text


def test_the_doctor_names_the_first_layer_and_kernel_that_part(
    model, verdicts, monkeypatch, capsys
):
    def examine():
        status = main([*DOCTOR, "--model", str(model)])
        return status, json.loads(capsys.readouterr().out)

    monkeypatch.setenv(ATTENTION, "1")
    status, report = examine()
    assert (status, report["faults"]) == (0, [])
    assert report["comparison"]["first_beyond_tolerance"] is None
    (verdict,) = (
        row["verdicts"]["native"] for row in report["kernels"] if row["site"].endswith("17-")
    )
    assert verdict["status"] == "ok"
    assert (verdict["gb_per_s"] is None) == (DEVICE == "cpu")

    # A fault that the first-start check cannot see: only in a layer after the first.
    spoil_attention(monkeypatch, lambda cache, batch: cache.storage_offset() > 0)
    status, report = examine()
    parted = report["comparison"]["first_beyond_tolerance"]
    assert (status, parted["step"], parted["operation"], parted["kernel"]) == (
        1,
        1,
        "decode_attention",
        "native",
    )
    assert parted["layer"].startswith("model.layers.1.self_attn")


@pytest.mark.parametrize(
    ("flags", "native_launches", "in_triton"),
    [
        (
            {"PACKED_GEMM": 1, "WIDENED_GEMM": 1},
            {"packed_stream", "packed_matrix", "packed_widen"},
            0,
        ),
        ({"PACKED_GEMM": 0, "TRITON_PACKED_GEMM": 1, "TRITON_MOE": 1}, set(), 1),
    ],
)
def test_flags_choose_the_packed_kernels_and_the_logits_change_only_by_rounding(
    tmp_path, monkeypatch, launches, flags, native_launches, in_triton
):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32}
    sizes |= {"num_experts": 2, "num_experts_per_tok": 2, "mlp_only_layers": [0]}
    model, logits, calls = write_model(tmp_path, "qwen3_moe", **sizes), [], []
    counted = wraps(linear := gemm.linear)(lambda *a, **k: calls.append(1) or linear(*a, **k))
    monkeypatch.setattr(gemm, "linear", counted)
    monkeypatch.setattr(selector, "CLEARLY_FASTER", math.inf)  # so that each default runs
    for name, value in {ATTENTION: 0, GEMM: 0, "VLLM_ROCM_TRITON_GEMM": 0}.items():
        monkeypatch.setenv(name, str(value))
    for name, value in flags.items():
        monkeypatch.setenv(f"VLLM_ROCM_{name}", str(value))
    for references in "10":
        monkeypatch.setenv("VLLM_ROCM_REFERENCE_KERNELS", references)
        llm = half(model, enforce_eager=True, quantization="int4", max_num_batched_tokens=80)
        logits.append(record_logits(worker_of(llm)))
        launches.clear(), calls.clear()
        for prompt in random_prompts(5, 70):
            tokens_of(llm, [prompt], greedy(2, allowed_token_ids=[7]))
    assert (set(launches), bool(calls)) == (native_launches, in_triton)
    assert ("native" in worker_of(llm).choices.summary()["packed_experts"]) != in_triton
    exact, fast = (torch.cat(steps) for steps in logits)
    assert (exact - fast).norm() / exact.norm() < 4e-3


def test_a_start_finds_what_tune_stored_for_a_checkpoint_whose_tensors_say_more_than_its_config(
    tmp_path, verdicts, monkeypatch, caplog
):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config, packer = (
        GPTQ | {"desc_act": True, "group_size": 32},
        partial(gptq, group=32, shuffled=True),
    )
    narrow, _ = write_packed(tmp_path, config, packer, **sizes)
    monkeypatch.setenv(ATTENTION, "0")
    monkeypatch.setenv("VLLM_ROCM_PACKED_GEMM", "1")
    assert (
        main(
            [
                "tune",
                str(narrow),
                "--dtype=half",
                "--num-gpu-blocks-override=128",
                "--max-num-batched-tokens=2",
            ]
        )
        == 0
    )
    caplog.clear()
    llm = half(narrow, max_num_batched_tokens=2, num_gpu_blocks_override=128)
    assert "native" in worker_of(llm).choices.summary()["packed_linear"]
    assert "Checked the kernels" not in caplog.text
