"""The native kernels on each target that can run them here: emulated AMD cards, and the GPU."""

import functools
import os
import shlex
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest
from filelock import FileLock

from benchmarks.counts.machine_code import HIP
from vllm_rocm import envs
from vllm_rocm.kernels.native import builder
from vllm_rocm.kernels.native.library import Library
from vllm_rocm.platforms import native, rocm
from vllm_rocm.platforms.detect import detect_device

CHECKOUT = Path(__file__).parents[2]
EMULATOR = CHECKOUT / "tests/native/emulator"
EMULATED = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
TARGETS = [*EMULATED, pytest.param("gpu", marks=pytest.mark.gpu)]
_COPIES = tempfile.TemporaryDirectory()
_BUILDS = Path(os.environ.get("TEST_BUILDS", _COPIES.name))
# The builder runs it beside the staged sources, and names the output last.
_ONCE = """
for output; do :; done
sources=$(find csrc -type f ! -name '*.o' -exec sha256sum {} + | LC_ALL=C sort)
kept=$builds/$(echo "$* $sources" | sha256sum | cut -c1-64)
exec 9>"$kept.lock"
flock 9
if [ ! -e "$kept" ]; then
  "$hipcc" "$@"
  cp "$output" "$kept.part"
  mv "$kept.part" "$kept"
fi
cp "$kept" "$output"
"""


def require(path, what):
    if not path.exists():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"needs {what}")


def require_hip_toolchain():
    require(HIP / "bin/hipcc", "the toolchain that scripts/install_hip_toolchain.sh assembles")


@functools.cache
def rocm_that_compiles_once():
    """A ROCM_PATH whose hipcc shares the result of each command with the run's other processes."""
    require_hip_toolchain()
    (hipcc := Path(_COPIES.name, "rocm/bin/hipcc")).parent.mkdir(parents=True)
    real, builds = (shlex.quote(str(path)) for path in (HIP / "bin/hipcc", _BUILDS))
    hipcc.write_text(f"#!/bin/sh -e\nhipcc={real} builds={builds}{_ONCE}")
    hipcc.chmod(0o755)
    return hipcc.parents[1]


def compile_emulated(arch, sources=builder.SOURCES, only=()):
    """The bytes of a library. `only`: the files whose kernels it holds, if not all."""
    require_hip_toolchain()
    with tempfile.TemporaryDirectory() as folder:
        files = builder.stage_sources(sources, Path(folder), hipify=True)
        if only:
            files = [file for file in files if Path(file).stem in ("errors", *only)]
        card = rocm.for_arch(arch)
        macros = [
            *("__HIP_PLATFORM_AMD__", f"__{arch}__", f"__{arch[:-2].upper()}__"),
            *(f'EMULATED_ARCH="{arch}"', f"EMULATED_WAVE={card.wave_width}"),
            f"EMULATED_UNITS={card.compute_units}",
        ]
        flags = "-x c++ -std=c++20 -O1 -march=native -fno-strict-aliasing -w"
        flags += " -shared -fPIC -fvisibility=hidden"
        command = [
            HIP / "llvm/clang++",
            *flags.split(),
            f"-I{EMULATOR}",
            *(f"-D{m}" for m in macros),
        ]
        command += [*files, EMULATOR / "runtime.cpp", "-o", "k.so"]
        subprocess.run(command, cwd=folder, check=True)
        return Path(folder, "k.so").read_bytes()


def load_copy(code):
    """Each copy is a device of its own."""
    path = Path(_COPIES.name, f"{uuid.uuid4()}.so")
    path.write_bytes(code)
    return Library(path)


@functools.cache
def emulated_code(arch):
    path = _BUILDS / arch
    with FileLock(f"{path}.lock"):
        if not path.exists():
            path.write_bytes(compile_emulated(arch))
        return path.read_bytes()


@functools.cache
def library_for(target):
    env = envs.read()
    return (
        native.load(detect_device(env), env)
        if target == "gpu"
        else load_copy(emulated_code(target))
    )


def device_of(target):
    return "cuda" if target == "gpu" else "cpu"


def own_format(target):
    return (detect_device(envs.read()) if target == "gpu" else rocm.for_arch(target)).stored_fp8
