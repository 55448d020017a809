"""The engine on the native kernels: its flags, its first-start check, its tuner and its doctor.

On a CPU they run in the emulator, as on an MI300X.
"""

import json
import math
import re
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.engines import (
    DEVICE,
    greedy,
    random_prompts,
    record_logits,
    start,
    tokens_of,
    worker_of,
)
from tests.support.native import CHECKOUT, compile_emulated, library_for, load_copy
from tests.support.tiny_models import write_model
from vllm_rocm.config import ModelShape
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.kernels.interface import KernelUse
from vllm_rocm.kernels.native import builder, paged_attention, skinny_gemm
from vllm_rocm.kernels.native.builder import BuildError
from vllm_rocm.kernels.native.library import Library
from vllm_rocm.platforms import cpu, native, rocm
from vllm_rocm.platforms.binding import REFERENCES
from vllm_rocm.platforms.site import Site
from vllm_rocm.tuning import selector, trial
from vllm_rocm.tuning.probes import Inputs, Probe, probe_for
from vllm_rocm.tuning.selector import KernelError
from vllm_rocm.tuning.trial import judge
from vllm_rocm.tuning.verdicts import VerdictFile

ATTENTION, GEMM = "VLLM_USE_ROCM_CUSTOM_PAGED_ATTN", "VLLM_USE_ROCM_SKINNY_GEMM"
PROMPTS = random_prompts(40, 9)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), **SIZES)


@pytest.fixture(autouse=True)
def _native_device(monkeypatch):
    if DEVICE == "cpu":
        library = library_for("gfx942")
        card = replace(
            cpu.describe(True), runs_native=True, runs_onednn=False, matrix_instructions="mfma"
        )
        monkeypatch.setattr(cpu, "describe", lambda _: card)
        monkeypatch.setattr(native, "load", lambda device, env: library)


@pytest.fixture
def verdicts(tmp_path, monkeypatch):
    """A folder of verdicts for this test alone. The check is of attention, and may drop it."""
    stored = selector.cache_dir.stored
    monkeypatch.setattr(
        selector.cache_dir,
        "stored",
        lambda env, name: tmp_path if name == "tuning" else stored(env, name),
    )
    monkeypatch.setenv("VLLM_ROCM_STRICT_KERNELS", "0")
    monkeypatch.setenv(GEMM, "0")
    return tmp_path


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], Library.launch
    monkeypatch.setattr(
        Library, "launch", lambda lib, name, *rest: seen.append(name) or launch(lib, name, *rest)
    )
    return seen


def half(model, **options):
    return start(model, dtype="float16", **options)


def spoil_attention(monkeypatch, when=lambda cache, batch: True):
    def wrong(query, cache, batch, params, out, *, library, right=paged_attention.decode_attention):
        right(query, cache, batch, params, out, library=library)
        if when(cache, batch):
            out[0, 0, 5] += 1

    monkeypatch.setattr(paged_attention, "decode_attention", wrong)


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


def test_a_wrong_kernel_is_caught_at_first_start_and_the_tokens_are_right(
    model, verdicts, monkeypatch, caplog
):
    with monkeypatch.context() as patch:
        patch.setenv(ATTENTION, "0")
        expected = tokens_of(half(model), PROMPTS, greedy())
    spoil_attention(monkeypatch)
    llm = half(model)
    assert "The native kernel for decode_attention rows 17- is dropped as wrong" in caplog.text
    assert "native" not in worker_of(llm).chosen["decode_attention"]
    assert tokens_of(llm, PROMPTS, greedy()) == expected
    monkeypatch.setenv("VLLM_ROCM_STRICT_KERNELS", "1")
    with pytest.raises(KernelError, match="dropped as wrong"):
        half(model)


def test_a_kernel_that_is_wrong_only_in_the_last_block_is_caught(model, verdicts, monkeypatch):
    spoil_attention(monkeypatch, lambda cache, batch: int(batch.block_table.max()) >= 3000)
    assert (
        "native"
        not in worker_of(half(model, num_gpu_blocks_override=3000)).chosen["decode_attention"]
    )


def test_one_wrong_number_of_a_gemm_is_caught(model, verdicts, monkeypatch):
    def wrong(x, weight, bias, *, library, entry_point):
        out = torch.nn.functional.linear(x, weight, bias)
        out[-1, -1] += 0.1
        return out

    monkeypatch.setattr(skinny_gemm, "linear", wrong)
    monkeypatch.setenv(GEMM, "1")
    assert worker_of(half(model)).chosen["linear"] == "torch"


def test_a_wrong_vendor_gemm_is_not_blamed_on_the_native_ones(model, verdicts, monkeypatch, caplog):
    linear = torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *arguments: linear(*arguments) * 1.05)
    monkeypatch.delenv(GEMM)
    chosen = worker_of(half(model)).by_site
    assert all(name.startswith("native") for site, name in chosen.items() if site.weight)
    assert "The torch kernel for linear" in caplog.text


@pytest.mark.parametrize(
    "loop", ["start < end; start += stride", "start < merge.count; start += kShares * kAhead"]
)
def test_the_check_repeats_every_loop_even_on_the_largest_card(loop, tmp_path):
    source = shutil.copytree(builder.SOURCES, tmp_path / "csrc") / "rocm/paged_attention.cu"
    assert loop in source.read_text()
    source.write_text(source.read_text().replace(loop, loop.split(";")[0] + "; start = 1 << 30"))
    kernel = partial(
        paged_attention.decode_attention,
        library=load_copy(compile_emulated("gfx942", source.parents[1])),
    )
    card = replace(rocm.CARDS["gfx942"], platform="cpu")
    use = KernelUse(ModelShape("float16", 1, 64, 1, 1, 1, 64), 16, windows={0})
    probe = probe_for(Site("decode_attention"), Inputs(card, use, 128))
    expected = probe.outputs(REFERENCES.decode_attention)
    assert judge(kernel, probe, expected, card, 0, nullcontext()).status == "wrong"


def test_a_kernel_that_cannot_be_timed_still_runs(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(trial, "microseconds", refuse)
    probe = Probe(lambda kernel: [torch.ones(1, 1)], lambda kernel: ([], 0), 0.0)
    verdict = judge(None, probe, probe.outputs(None), cpu.describe(False), 5, nullcontext())
    assert (verdict.status, verdict.microseconds) == ("ok", None)


def test_a_job_keeps_the_crash_that_another_recorded(tmp_path):
    first, second = (VerdictFile(tmp_path, {}) for _ in range(2))
    for file, status in ((first, "crashed"), (second, "ok")):
        file.record("site", "native", selector.Verdict(status))
        file.save({})
    assert VerdictFile(tmp_path, {}).verdicts["site"]["native"].status == "crashed"


def test_verdicts_are_kept_until_they_are_cleared_or_damaged(model, verdicts, monkeypatch):
    trials = []
    monkeypatch.setattr(selector, "judge", lambda *arguments: trials.append(1) or judge(*arguments))

    def checks():
        trials.clear()
        half(model)
        return bool(trials)

    assert [checks(), checks()] == [True, False]
    next(verdicts.glob("*.json")).write_text('{"format_version": 1, "verdi')
    assert [checks(), checks()] == [True, False]
    assert main(["tune", "--clear"]) == 0
    assert checks()
    monkeypatch.setattr(selector.verdicts, "kernel_source_hash", lambda: "edited")
    assert checks()


def test_a_kernel_that_raises_is_dropped_and_tried_again_next_time(model, verdicts, monkeypatch):
    monkeypatch.setenv(ATTENTION, "1")
    with monkeypatch.context() as patch:
        patch.setattr(paged_attention, "decode_attention", lambda *_, library: 1 / 0)
        assert worker_of(half(model)).chosen["decode_attention"] == "torch"
    assert worker_of(half(model)).chosen["decode_attention"] == "native"


DIE_ON_TRIAL = """
import os, resource, sys
from pathlib import Path
from vllm_rocm.tuning.crash_notes import on_trial

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with on_trial(Path(sys.argv[1]), "decode_attention rows 1-16", "native"):
    os.kill(os.getpid(), int(sys.argv[2]))
"""


@pytest.mark.parametrize(
    ("death", "afterwards"),
    [
        (signal.SIGABRT, "torch"),
        (signal.SIGSEGV, "torch"),
        (signal.SIGKILL, "native"),
        (signal.SIGTERM, "native"),
    ],
)
def test_a_crash_condemns_the_kernel_on_trial_and_a_kill_does_not(
    model, verdicts, monkeypatch, death, afterwards
):
    monkeypatch.setenv(ATTENTION, "1")
    half(model)
    (file := next(verdicts.glob("*.json"))).unlink()
    assert (
        subprocess.run([sys.executable, "-c", DIE_ON_TRIAL, file, str(int(death))]).returncode
        == -death
    )
    assert [worker_of(half(model)).chosen["decode_attention"] for _ in range(2)] == [afterwards] * 2


@pytest.mark.parametrize(("rival_time", "winner"), [(9.6, "native_stream"), (9.4, "torch")])
def test_a_rival_wins_only_when_it_is_clearly_faster(
    model, verdicts, monkeypatch, capsys, rival_time, winner
):
    def timed(kernel, *_):
        return selector.Verdict("ok", 0.0, 10.0 if isinstance(kernel, partial) else rival_time)

    monkeypatch.setattr(selector, "judge", timed)
    monkeypatch.delenv(GEMM)
    assert main(["tune", str(model), "--dtype=half", "--num-gpu-blocks-override=128"]) == 0
    (file,) = verdicts.glob("*.json")
    assert str(file) in capsys.readouterr().out
    assert json.loads(file.read_text())["chosen"]["linear 384x32 rows 1-1"] == winner


def test_later_starts_use_the_launch_shape_that_tune_found(model, verdicts, monkeypatch):
    def timed(kernel, *_):
        return selector.Verdict(
            "ok",
            0.0,
            1.0
            if str(getattr(kernel, "keywords", {}).get("tiles")).startswith("128x32x8")
            else 2.0,
        )

    monkeypatch.setattr(selector, "judge", timed)
    monkeypatch.setenv("VLLM_USE_TRITON_FLASH_ATTN", "1")
    before = half(model)
    assert main(["tune", str(model), "--dtype=half", "--num-gpu-blocks-override=128"]) == 0
    after = half(model)
    assert not any("/" in name for name in worker_of(before).by_site.values())
    assert any(name.startswith("triton/128x32x8") for name in worker_of(after).by_site.values())
    assert tokens_of(after, PROMPTS, greedy(2)) == tokens_of(before, PROMPTS, greedy(2))


def test_a_pinned_file_decides_but_never_for_a_wrong_kernel(model, verdicts, monkeypatch):
    chosen = {"decode_attention rows 1-16": "torch", "decode_attention rows 17-": "native"}
    (pin := verdicts / "pin").write_text(
        json.dumps({"format_version": 1, "chosen": chosen}), "utf-8-sig"
    )
    monkeypatch.setenv("VLLM_ROCM_TUNING_FILE", str(pin))
    assert worker_of(half(model)).chosen["decode_attention"] == "native+torch"
    next(verdicts.glob("*.json")).unlink()
    spoil_attention(monkeypatch)
    assert "native" not in worker_of(half(model)).chosen["decode_attention"]
    pin.write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="not a tuning file of format_version 1"):
        half(model)


def test_without_a_compiler_the_other_kernels_run_and_the_log_says_so(
    model, verdicts, monkeypatch, caplog
):
    def no_compiler(device, env):
        raise BuildError("no GPU compiler (hipcc or nvcc) was found")

    monkeypatch.setattr(native, "load", no_compiler)
    assert worker_of(half(model)).chosen["decode_attention"] == (
        "torch" if DEVICE == "cpu" else "triton"
    )
    assert "stand in for the native kernels: no GPU compiler" in caplog.text


def test_the_doctor_names_the_first_layer_and_kernel_that_part(
    model, verdicts, monkeypatch, capsys
):
    def examine():
        status = main(
            ["doctor", "--model", str(model), "--dtype", "half", "--prompt", "the fox", "--json"]
        )
        return status, json.loads(capsys.readouterr().out)

    monkeypatch.setenv(ATTENTION, "1")
    status, report = examine()
    assert (status, report["faults"], report["comparison"]["first_beyond_tolerance"]) == (
        0,
        [],
        None,
    )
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
    ("script", "flags", "rows"),
    [
        (
            "paged_attention",
            "--seq_len 40,300 --version v1 v2 --num-query-heads 16 --use-alibi",
            12,
        ),
        ("skinny_gemm", "--tokens 1 16 --rows 64 --k 72 --padding 2 --bias", 5),
        ("fp8_gemm", "--tokens 2 --rows 40 --k 512 --scales block channel", 4),
        ("moe", "--tokens 3 --experts 2 --hidden 256 --inner 128 --weights wide block", 4),
    ],
)
def test_a_benchmark_checks_each_kernel_and_writes_its_files(
    script, flags, rows, tmp_path, monkeypatch
):
    outputs = {
        kind: tmp_path / f"out.{end}"
        for kind, end in [("csv", "csv"), ("json", "json"), ("plot", "png")]
    }
    fast = "triton" if script == "moe" else "native"
    if script == "moe":
        monkeypatch.setenv("VLLM_ROCM_TRITON_MOE", "1")
        flags += " --dtype half"
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks/kernels")
    monkeypatch.setattr(
        "sys.argv", ["", *flags.split(), *(f"--{kind}={path}" for kind, path in outputs.items())]
    )
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(CHECKOUT / f"benchmarks/kernels/benchmark_{script}.py", run_name="__main__")
    results = json.loads(outputs["json"].read_text())["results"]
    assert len(results) == len(outputs["csv"].read_text().splitlines()) - 1 >= rows
    assert {row["status"] for row in results if row["kernel"].startswith(fast)} == {"ok"}
    assert outputs["plot"].read_bytes().startswith(b"\x89PNG")


def test_a_benchmark_gives_a_wrong_kernel_no_time_and_fails(monkeypatch, capsys):
    spoil_attention(monkeypatch)
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks/kernels")
    monkeypatch.setattr("sys.argv", ["", "--seq-len", "20", "--num-query-heads", "8"])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(
            CHECKOUT / "benchmarks/kernels/benchmark_paged_attention.py", run_name="__main__"
        )
    assert re.search(r"native +\S+ +WRONG", capsys.readouterr().out)
