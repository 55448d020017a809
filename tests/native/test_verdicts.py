"""Verdicts that last: crashes, the tuner, and pinned files."""

import json
import signal
import subprocess
import sys
from functools import partial

import pytest

from tests.support.engines import (
    DEVICE,
    choices_of,
    greedy,
    tokens_of,
    worker_of,
)
from tests.support.native_engine import ATTENTION, GEMM, PROMPTS, half, spoil_attention
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.tuning import selector
from vllm_rocm.tuning.trial import judge
from vllm_rocm.tuning.verdicts import VerdictFile

pytestmark = pytest.mark.usefixtures("native_device")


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
@pytest.mark.slow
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
    assert [choices_of(half(model)).summary()["decode_attention"] for _ in range(2)] == [
        afterwards
    ] * 2


@pytest.mark.parametrize(("rival_time", "winner"), [(9.6, "native_stream"), (9.4, "torch")])
def test_a_rival_wins_only_when_it_is_clearly_faster(
    model, verdicts, monkeypatch, capsys, rival_time, winner
):
    def timed(kernels, *_):
        return selector.Verdict("ok", 0.0, 10.0 if isinstance(kernels[0], partial) else rival_time)

    monkeypatch.setattr(selector, "judge", timed)
    monkeypatch.delenv(GEMM)
    assert main(["tune", str(model), "--dtype=half", "--num-gpu-blocks-override=128"]) == 0
    (file,) = verdicts.glob("*.json")
    assert str(file) in capsys.readouterr().out
    assert json.loads(file.read_text())["chosen"]["linear 384x32 rows 1-1"] == winner


def test_later_starts_use_the_launch_shape_that_tune_found(model, verdicts, monkeypatch):
    def timed(kernels, *_):
        return selector.Verdict(
            "ok",
            0.0,
            1.0
            if str(getattr(kernels[0], "keywords", {}).get("tiles")).startswith("128x32x8")
            else 2.0,
        )

    monkeypatch.setattr(selector, "judge", timed)
    monkeypatch.setenv("VLLM_USE_TRITON_FLASH_ATTN", "1")
    before = half(model)
    assert main(["tune", str(model), "--dtype=half", "--num-gpu-blocks-override=128"]) == 0
    after = half(model)
    assert not any("/" in name for name in worker_of(before).choices.by_site.values())
    assert any(
        name.startswith("triton/128x32x8") for name in worker_of(after).choices.by_site.values()
    )
    assert tokens_of(after, PROMPTS, greedy(2)) == tokens_of(before, PROMPTS, greedy(2))


def test_a_pinned_file_decides_but_never_for_a_wrong_kernel(model, verdicts, monkeypatch):
    chosen = {"decode_attention rows 1-16": "torch", "decode_attention rows 17-": "native"}
    (pin := verdicts / "pin").write_text(
        json.dumps({"format_version": 1, "chosen": chosen}), "utf-8-sig"
    )
    monkeypatch.setenv("VLLM_ROCM_TUNING_FILE", str(pin))
    assert choices_of(half(model)).summary()["decode_attention"] == "native+torch"
    next(verdicts.glob("*.json")).unlink()
    spoil_attention(monkeypatch)
    assert "native" not in choices_of(half(model)).summary()["decode_attention"]
    pin.write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="not a tuning file of format_version 1"):
        half(model)


@pytest.mark.skipif(DEVICE != "cpu", reason="each card has a default of its own")
def test_a_pin_may_spell_out_the_default_launch_shape(model, verdicts, monkeypatch):
    monkeypatch.setenv("VLLM_USE_TRITON_FLASH_ATTN", "1")
    chosen = {"prefill_attention": "triton/64x32x4x3"}
    (pin := verdicts / "pin").write_text(json.dumps({"format_version": 1, "chosen": chosen}))
    monkeypatch.setenv("VLLM_ROCM_TUNING_FILE", str(pin))
    monkeypatch.setattr(selector, "warn_once", pytest.fail)
    assert choices_of(half(model)).summary()["prefill_attention"] == "triton"
