"""What is compiled for the AMD targets. Tests that share a result are in one xdist group."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.counts.count import Count
from benchmarks.counts.native_kernels import build
from tests.support.native import CHECKOUT, require, require_hip_toolchain, rocm_that_compiles_once
from vllm_rocm.platforms.rocm import CARDS

IMAGE_TRITON = CHECKOUT / ".image-triton"
TRITON_BUILDS = [
    pytest.param(arch, triton, marks=pytest.mark.xdist_group(f"{arch}-{triton}"))
    for arch, card in CARDS.items()
    for triton in ("image", "newest")
    if card.runs_triton
]
_ROOT = tempfile.TemporaryDirectory()


@functools.cache
def amd_library():
    """For every target. gfx908 is asked for too, and must be left out."""
    folder = Path(_ROOT.name, "vllm_rocm/native")
    return build([*CARDS, "gfx908"], folder, rocm_that_compiles_once())


def triton_counts(arch, triton):
    return _counted(arch, triton)[0]


def two_way_counts(arch, triton):
    return _counted(arch, triton)[1]


@functools.cache
def _counted(arch, triton):
    require_hip_toolchain()
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    # Nothing reads the line tables or the stages before the binary.
    env |= {"TRITON_DISABLE_LINE_INFO": "1", "TRITON_STORE_BINARY_ONLY": "1"}
    options = [arch, "--only=triton", "--json"]
    if triton == "image":
        require(IMAGE_TRITON, "`make image-triton`")
        options += ["--rivals", "llama-8b", "fp8-by-channel"]  # all would take twice as long
        env["PYTHONPATH"] = str(IMAGE_TRITON)
    command = [sys.executable, "-m", "tests.support.two_way_counts", *options]
    done = subprocess.run(command, env=env, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    counts, two_way = (
        [Count(**json.loads(line)) for line in part.splitlines()]
        for part in done.stdout.split("\n\n")
    )
    if triton == "image":
        assert (IMAGE_TRITON / f"triton-{counts[0].compiler.split()[1]}.dist-info").exists()
    return counts, two_way
