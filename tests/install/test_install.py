"""Installs the package as users do, and runs it outside the checkout. See `make test-install`."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from scripts.setup_venv import borrow_torch
from tests.support import mock_vllm
from tests.support.native import CHECKOUT, rocm_that_compiles_once
from vllm_rocm.platforms.rocm import CARDS

VLLM_INFO = "vllm-0.36.0.dist-info"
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


def site_of(python):
    return Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())


def image_steps(source):
    lines = (source / "Dockerfile.rocm").read_text().replace("\\\n", "").splitlines()
    steps = (line.removeprefix("RUN ") for line in lines if line.startswith("RUN "))
    return [step.replace("/app/vllm_rocm", str(source)) for step in steps]


def in_image(step, python, replace_vllm):
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "REPLACE_VLLM": replace_vllm}
    return subprocess.run(step, shell=True, env=env, cwd="/", capture_output=True, text=True)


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
    rocm = rocm_that_compiles_once()
    dockerfile = (source / "Dockerfile.rocm").read_text()
    assert f'ARG TARGETS="{";".join(CARDS)}"' in dockerfile
    step, compat_step = image_steps(source)
    # This torch poses as ROCm's in every process of the new environment.
    site = site_of(python)
    (site / "posing_as_rocm.pth").write_text("import torch; torch.version.hip = '7.1.0'\n")
    env = os.environ | {"PYTHON": str(python), "PYTORCH_ROCM_ARCH": ";".join(CARDS)}

    lacking = subprocess.run(
        [step], env=env | {"ROCM_PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert lacking.returncode == 1
    assert "The kernels were not built" in lacking.stderr
    assert run(step, env=env | {"ROCM_PATH": str(rocm)}).split()[-len(CARDS) :] == list(CARDS)
    assert not (site / "torch").exists()
    assert in_image(compat_step, python, "false").returncode == 0
    assert run(python.with_name("vllm"), "--version", cwd=tmp_path) == "0.36.0\n"


def test_compat_installs_nothing_but_itself(source, python, tmp_path):
    site = site_of(python)
    before = set(site.glob("*.dist-info"))
    for _ in range(2):  # it does not take itself for a real vLLM
        run(python, "-m", "pip", "install", "--quiet", "./compat", cwd=source)
    assert {each.name for each in set(site.glob("*.dist-info")) - before} == {VLLM_INFO}
    assert "Requires-Dist" not in (site / VLLM_INFO / "METADATA").read_text()
    env = os.environ | {"PYTHONPATH": str(source)}
    command = python.with_name("vllm")
    assert "serve" in run(command, "--help", cwd=tmp_path, env=env)
    assert "Ours, as vllm 0.36.0" in run(command, "doctor", "--card=mi300x", cwd=tmp_path, env=env)


def test_compat_replaces_a_real_vllm_only_when_told_to(source, python, tmp_path):
    (real := tmp_path / "real").mkdir()
    (real / "pyproject.toml").write_text('[project]\nname = "vllm"\nversion = "0.30.0"\n')
    (real / "vllm").mkdir()
    shutil.copy(mock_vllm.__file__, real / "vllm/__init__.py")
    pip = [python, "-m", "pip", "install", "--quiet"]
    run(*pip, real)
    _, step = image_steps(source)

    def version():
        return run(python, "-c", "import vllm; print(vllm.__version__)", cwd=tmp_path).strip()

    attempts = [
        subprocess.run([*pip, *flags, source / "compat"], capture_output=True, text=True)
        for flags in ([], ["--editable"])
    ]
    # uv builds in a bare environment, and the real one is only further along the PATH.
    venv.create(tmp_path / "bare", symlinks=True)
    run(*pip, "--target", tmp_path / "tools", "setuptools>=77")
    env = {"PATH": f"{tmp_path}/bare/bin:{python.parent}", "PYTHONPATH": str(tmp_path / "tools")}
    build = ["python3", "-c", f"import guarded_build as b; b.build_wheel({str(tmp_path)!r})"]
    attempts.append(
        subprocess.run(build, env=env, cwd=source / "compat", capture_output=True, text=True)
    )
    run(*pip, "setuptools>=77")  # as the image's first step does
    for attempt in (*attempts, in_image(step, python, "false")):
        assert attempt.returncode == 1
        assert f"A real vLLM is installed in {site_of(python)}" in attempt.stderr
    assert version() == mock_vllm.__version__
    assert in_image(step, python, "true").returncode == 0
    assert [each.name for each in site_of(python).glob("vllm-*")] == [VLLM_INFO]
    assert "vllm_rocm" in (site_of(python) / "vllm/__init__.py").read_text()
