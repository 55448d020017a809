"""The scripts in benchmarks/kernels."""

import csv
import importlib
import json
import re
import runpy
from xml.etree import ElementTree

import pytest

from tests.support.engines import force_triton
from tests.support.native import CHECKOUT
from tests.support.native_engine import spoil_attention

pytestmark = pytest.mark.usefixtures("native_device")


@pytest.mark.parametrize(
    ("script", "flags", "rows"),
    [
        (
            "paged_attention",
            "--seq_len 40,300 --version v1 v2 --num-query-heads 16 --use-alibi",
            12,
        ),
        ("latent_attention", "--heads 20 --seq-len 70 --top-k 0 40 --dtype half", 2),
        ("skinny_gemm", "--tokens 1 16 --rows 64 --k 72 --padding 2 --bias", 5),
        ("fp8_gemm", "--tokens 2 --rows 40 --k 512 --scales block channel", 4),
        ("packed_gemm", "--tokens 1 3 70 --rows 40 --k 160 --weights awq mxfp4", 8),
        ("gated_delta", "--sequences 1 --tokens 9 --key-heads 1 --value-heads 1 --head-size 16", 3),
        ("indexer", "--operation decodes prompts top_k --tokens 2 --seq-len 300 --top-k 9", 3),
        (
            "moe",
            "--tokens 3 --experts 2 --top-k 2 --hidden 256 --inner 128 --weights wide block int4",
            5,
        ),
    ],
)
@pytest.mark.slow
def test_a_benchmark_checks_each_kernel_and_writes_its_files(
    script, flags, rows, tmp_path, monkeypatch
):
    outputs = {
        kind: tmp_path / f"out.{end}"
        for kind, end in [("csv", "csv"), ("json", "json"), ("plot", "png")]
    }
    fast = "triton" if script in ("moe", "gated_delta", "indexer") else "native"
    if fast == "triton":
        force_triton(monkeypatch, "MOE", "DELTA_STEP", "DELTA_CHUNKS", "INDEXER")
        flags += " --dtype half"
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks/kernels")
    monkeypatch.setattr(
        "sys.argv", ["", *flags.split(), *(f"--{kind}={path}" for kind, path in outputs.items())]
    )
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(CHECKOUT / f"benchmarks/kernels/benchmark_{script}.py", run_name="__main__")
    results = json.loads(outputs["json"].read_text())["results"]
    assert len(results) == len(outputs["csv"].read_text().splitlines()) - 1 >= rows
    statuses = {row["status"] for row in results if row["kernel"].startswith(fast)}
    assert {each for each in statuses if not each.startswith("skipped: it takes only")} == {"ok"}
    assert outputs["plot"].read_bytes().startswith(b"\x89PNG")


def test_the_files_name_the_device_and_say_why_a_kernel_was_skipped(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_TRITON_GEMM", "0")
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks/kernels")
    table, picture = tmp_path / "out.csv", tmp_path / "out.svg"
    flags = f"--tokens 1 16 32 --rows 64 --k 72 --csv {table} --plot {picture}"
    monkeypatch.setattr("sys.argv", ["", *flags.split()])
    monkeypatch.setitem(importlib.import_module("matplotlib").rcParams, "svg.fonttype", "none")
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(
            CHECKOUT / "benchmarks/kernels/benchmark_skinny_gemm.py", run_name="__main__"
        )
    rows = {(r["tokens"], r["kernel"]): r for r in csv.DictReader(table.read_text().splitlines())}
    skipped = rows["16", "native_stream"]
    assert skipped["status"] == "skipped: it takes only 1 to 4 tokens"
    assert rows["32", "triton"]["status"] == "skipped: a VLLM_ variable switches it off"
    assert "VLLM_ROCM_TRITON_GEMM=0" in skipped["flags"]
    assert "torch 2." in skipped["versions"]
    words = " ".join(ElementTree.parse(picture).getroot().itertext())
    for expected in (skipped["device"], skipped["versions"], skipped["status"], "native_matrix"):
        assert expected in words


def test_a_grid_gets_curves_along_one_size_and_other_shapes_share_a_panel(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks/kernels")
    curves, axes = importlib.import_module("curves"), ["tokens", "rows", "k"]
    weights = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
    grid = [{"tokens": tokens, "rows": n, "k": k} for tokens in (1, 4) for n, k in weights]
    assert [panel.sizes for panel in curves.panels(grid, axes)] == [["tokens"]] * 4
    assert [panel.sizes for panel in curves.panels(grid[2:5], axes)] == [axes]
    times = {"triton": 3, "triton/wide": 2, "native": 4}
    rows = [grid[0] | {"kernel": k, "microseconds": t, "status": "ok"} for k, t in times.items()]
    points = {row["kernel"]: row["microseconds"] for row in curves.fastest_shapes(rows, axes)}
    assert points == {"triton": 2, "native": 4}


def test_a_benchmark_gives_a_wrong_kernel_no_time_and_fails(monkeypatch, capsys):
    spoil_attention(monkeypatch)
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks/kernels")
    monkeypatch.setattr("sys.argv", ["", "--seq-len", "20", "--num-query-heads", "8"])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(
            CHECKOUT / "benchmarks/kernels/benchmark_paged_attention.py", run_name="__main__"
        )
    assert re.search(r"native +\S+ +WRONG", capsys.readouterr().out)
