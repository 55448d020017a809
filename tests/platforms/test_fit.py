"""Whether the doctor finds that a model fits, and what it advises if not."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support.popular import ROWS
from tests.support.published_configs import LLAMA_8B
from tests.support.published_files import write_config
from vllm_rocm import EngineArgs, envs
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.platforms import cards
from vllm_rocm.worker.footprint import Footprint
from vllm_rocm.worker.memory import GIB, GpuMemory

GPT_OSS_20B = json.loads(
    (Path(__file__).parents[2] / "benchmarks/shapes/gpt-oss-20b.json").read_text()
)
GEMMA_3_27B = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def folder_of(tmp_path):
    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return write


@pytest.fixture
def doctor(folder_of, capsys):
    def fit(config, card, **options):
        flags = [f"--{name}={value}" for name, value in options.items()]
        status = main(["doctor", folder_of(config), "--card", card, "--json", *flags])
        report = json.loads(capsys.readouterr().out)
        assert "fit" in report, report["faults"]
        assert status == (not report["fit"]["fits"])
        return report["fit"]

    return fit


def changes_of(fit):
    return [remedy["changes"] for remedy in fit["remedies"]]


# An RX 9070 XT's driver reports 16,304 MiB.
@pytest.mark.parametrize("card", ["7800xt", "rx9070xt 15.92GB"])
def test_gpt_oss_20b_fits_16_gb_with_8k_of_context(doctor, card):
    fit = doctor(GPT_OSS_20B, card, max_model_len=8192)
    assert fit["fits"]
    assert 13.5e9 < fit["weight_bytes"] < 14.5e9


def test_more_memory_never_makes_a_model_cease_to_fit(doctor):
    options = {"quantization": "int4", "max_model_len": 8192}
    fits = [doctor(GEMMA_3_27B, f"gfx1100:{size}GB", **options) for size in (21, 22, 23, 24, 30)]
    assert all(fit["fits"] for fit in fits)
    assert [fit["small_steps"] for fit in fits] == [True] * 4 + [False]


def test_weights_that_have_no_kernel_on_a_card_are_named(folder_of, capsys):
    for card, is_slow in (("w6800", True), ("w7800", False)):
        main(["doctor", folder_of(GEMMA_3_27B), "--card", card, "--quantization=int4"])
        assert ("Slow      Some int4 GEMMs have no kernel" in capsys.readouterr().out) == is_slow


def test_a_27b_model_fits_24_gb_in_4_bits_and_is_told_so(doctor):
    assert doctor(GEMMA_3_27B, "7900xtx", quantization="int4", max_model_len=8192)["fits"]
    assert changes_of(doctor(GEMMA_3_27B, "7900xtx", max_model_len=8192)) == [
        ["4-bit weights"],
        ["4 GPUs"],
        ["FP8 weights", "2 GPUs"],
    ]


@pytest.mark.parametrize(
    ("card", "options", "expected"),
    [
        ("rx9070", {}, [["FP8 weights"], ["4-bit weights"], ["2 GPUs"]]),
        ("7900xtx", {"max_model_len": 50_000}, [["an FP8 cache"], ["a shorter context"]]),
        ("7900xtx", {"max_model_len": 44_400}, [["no padding"], ["smaller steps"]]),
        ("rx9070", {"max_model_len": 80_000}, [["an FP8 cache", "4-bit weights"], ["2 GPUs"]]),
    ],
)
def test_every_remedy_fits_when_it_is_followed(doctor, card, options, expected):
    fit = doctor(LLAMA_8B, card, **options)
    assert [each for each in expected if each not in changes_of(fit)] == []
    for remedy in fit["remedies"]:
        with envs.changed(remedy["variables"]):
            followed = doctor(LLAMA_8B, card, **options | remedy["options"])
        assert (followed["fits"], followed["remedies"]) == (True, [])
        assert remedy["context"] == min(followed["max_model_len"], followed["longest_sequence"])


@pytest.mark.parametrize("option", ["max_model_len", "tensor_parallel_size"])
def test_the_advised_context_is_the_longest_and_the_advised_split_the_smallest(doctor, option):
    remedies = doctor(LLAMA_8B, "7900xtx", max_model_len=131072)["remedies"]
    (best,) = (each["options"][option] for each in remedies if list(each["options"]) == [option])
    beyond = best + 1 if option == "max_model_len" else best // 2
    assert not doctor(LLAMA_8B, "7900xtx", **{"max_model_len": 131072, option: beyond})["fits"]


def test_a_split_that_leaves_next_to_no_context_is_no_advice(doctor):
    fit = doctor(GEMMA_3_27B, "gfx1100:29.35GB")
    assert fit["smallest_tensor_parallel_size"] == 2
    assert ["2 GPUs"] not in changes_of(fit)
    assert ["4 GPUs"] in changes_of(fit)


def test_a_quantized_checkpoint_is_not_told_to_quantize(doctor):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    assert changes_of(doctor(LLAMA_8B | {"quantization_config": awq}, "5GB")) == [["2 GPUs"]]


def test_the_advice_is_printed_as_flags_or_said_to_be_lacking(folder_of, capsys):
    assert main(["doctor", model := folder_of(LLAMA_8B), "--card=rx9070"]) == 1
    assert "\n          --quantization int4\n" in capsys.readouterr().out
    assert main(["doctor", model, "--card=0.5GB"]) == 1
    assert "No format, context or split does." in capsys.readouterr().out


def test_a_model_that_fits_without_its_image_tower_is_told_so(tmp_path, capsys):
    (row,) = (each for each in ROWS if each.name.endswith("/Qwen3.6-27B-AWQ-INT4"))
    write_config(tmp_path, row.config)
    command = ["doctor", str(tmp_path), "--card=7900xtx", "--max-model-len=8192"]
    assert main(command) == 1
    assert (
        "no images (context: 8,192):\n          --language-model-only\n" in capsys.readouterr().out
    )
    assert main([*command, "--language-model-only"]) == 0


def test_the_estimate_is_not_below_what_a_start_measured(folder_of):
    """On an H100, 66.0 of the 71.3 GiB allowed went to these weights and their cache."""
    device = replace(cards.find("mi300x").device, memory_bytes=int(71.3 / 0.9 * GIB))
    config = resolve_config(EngineArgs(folder_of(LLAMA_8B), max_model_len=32768), device)
    fit = Footprint.of(config).fit(config, GpuMemory.expected(device, present=False))
    assert 5.3 < fit.working_bytes / GIB < 1.3 * 5.3


@pytest.mark.parametrize(
    ("card", "tokens", "sequences", "share"),
    [("7900xt", 2048, 64, 0.92), ("7900xtx", 8192, 256, 0.9), ("mi300x", 16384, 1024, 0.9)],
)
def test_a_start_takes_smaller_steps_and_more_of_a_card_that_its_weights_crowd(
    folder_of, monkeypatch, card, tokens, sequences, share
):
    config = resolve_config(EngineArgs(folder_of(LLAMA_8B)), cards.find(card).device)
    limits, size = config.scheduler, config.device.memory_bytes
    assert (limits.max_num_batched_tokens, limits.max_num_seqs) == (tokens, sequences)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (size, size))
    assert GpuMemory.now(config).allowed(config) == int(share * size)
