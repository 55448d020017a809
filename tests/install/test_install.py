"""Installs the package as users do, and runs it outside the checkout. See `make test-install`."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from benchmarks.counts.machine_code import HIP
from scripts.setup_venv import borrow_torch
from tests.support.native import CHECKOUT, require_hip_toolchain
from vllm_rocm.platforms.rocm import CARDS

EXAMPLE = """
import sys, vllm_rocm
from vllm_rocm import LLM, SamplingParams
from vllm_rocm.kernels.native.builder import SOURCES

assert vllm_rocm.__file__.startswith(sys.prefix) and (SOURCES / "rocm/skinny_gemm.cu").exists()
prompts = ["Hello, my name is", "The capital of France is"]
llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
outputs = llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95))
print([len(output.outputs[0].text) > 0 for output in outputs])
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    """A git repository of the checkout's files as they are now."""
    folder = tmp_path / "source"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=CHECKOUT).splitlines():
        if (CHECKOUT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    for words in (
        "init -q",
        "add .",
        "-c user.name=test -c user.email=test@example.com commit -qm all",
    ):
        run("git", *words.split(), cwd=folder)
    return folder


@pytest.fixture
def python(tmp_path):
    """A new environment that borrows this one's dependencies, but not its vllm_rocm."""
    venv.create(tmp_path / "env", with_pip=True, symlinks=True)
    borrow_torch(tmp_path / "env/bin/python")
    return tmp_path / "env/bin/python"


@pytest.mark.hub
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_package_runs_the_example(origin, source, python, tmp_path):
    wanted = f"git+{source.as_uri()}"
    if origin == "wheel":
        run(
            sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source
        )  # by way of an sdist
        (wanted,) = (tmp_path / "dist").glob("*.whl")
    run(python, "-m", "pip", "install", "--quiet", "--force-reinstall", "--no-deps", wanted)
    shutil.rmtree(source)
    assert run(python, "-c", EXAMPLE, cwd=tmp_path) == "[True, True]\n"
    assert "generate" in run(python.with_name("vllm-rocm"), "--help", cwd=tmp_path)


def test_the_images_steps_build_every_target_and_fail_without_a_compiler(source, python, tmp_path):
    require_hip_toolchain()
    dockerfile = (source / "Dockerfile.rocm").read_text()
    assert f'ARG TARGETS="{";".join(CARDS)}"' in dockerfile
    (step,) = (
        line.removeprefix("RUN ") for line in dockerfile.splitlines() if line.startswith("RUN ")
    )
    step = step.replace("/app/vllm_rocm", str(source))
    # This torch poses as ROCm's in every process of the new environment.
    site = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    (site / "posing_as_rocm.pth").write_text("import torch; torch.version.hip = '7.1.0'\n")
    env = os.environ | {"PYTHON": str(python), "PYTORCH_ROCM_ARCH": ";".join(CARDS)}

    lacking = subprocess.run(
        [step], env=env | {"ROCM_PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert lacking.returncode == 1
    assert "The kernels were not built" in lacking.stderr
    assert run(step, env=env | {"ROCM_PATH": str(HIP)}).split()[-len(CARDS) :] == list(CARDS)
    assert not (site / "torch").exists()
