"""The scripts in benchmarks/kernels."""

import json
import re
import runpy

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
        ("moe", "--tokens 3 --experts 2 --hidden 256 --inner 128 --weights wide block int4", 5),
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
