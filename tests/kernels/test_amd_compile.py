"""Every Triton launch that the engine would make on an AMD card compiles for it."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.compile_triton import MODELS
from tests.support.native import CHECKOUT
from vllm_rocm.platforms.rocm import CARDS

pytestmark = pytest.mark.targets
TARGETS = [arch for arch, card in CARDS.items() if card.runs_triton]
GEMMS = {"_gemm", "_experts_gemm"}
MULTIPLIERS = {"_shared_prefix", "_prefill_attention", "_decode_attention", *GEMMS}
EVERY_MODELS = {
    *("_prefill_attention", "_decode_attention", "_merge_parts"),
    *("_rms_norm", "_rope_and_cache", "_sample"),
}
EXPERTS = {"_route", "_group_pairs", "_experts_gemm", "_weighted_sum"}


@pytest.mark.parametrize("arch", TARGETS)
def test_every_kernel_compiles_within_the_lds_and_uses_matrix_instructions(arch):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    card, command = CARDS[arch], [sys.executable, "-m", "tests.support.compile_triton", arch]
    done = subprocess.run(command, env=env, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    for model in MODELS:
        expected = EVERY_MODELS | (EXPERTS if "experts" in model else {"_activate"})
        expected |= set() if model == "float32" else {"_gemm"}
        expected |= set() if model in ("odd-sizes", "wide-heads") else {"_shared_prefix"}
        assert {report["kernel"] for report in reports if report["model"] == model} >= expected
        narrow = {r["kernel"] for r in reports if r["model"] == model and r["fp8"]}
        assert narrow == (expected & GEMMS if "fp8" in model and card.fp8_format else set())
    for report in reports:
        assert report["lds"] <= card.lds_bytes, report
        assert report["threads"] <= 1024, report
        if report["kernel"] in MULTIPLIERS and report["model"] != "float32":
            assert report["matrix"] == [card.matrix_instructions], report
        if report["kernel"] in GEMMS:
            assert report["fp8"] == report["fp8_inputs"], report
            assert report["spills"] == 0, report
