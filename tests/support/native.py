"""The native kernels on each target that can run them here: emulated AMD cards, and the GPU."""

import functools
import os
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
# With huge pages and longer free lists, LLVM takes a fifth less time.
FAST_MALLOC = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=4096"}
_COPIES = tempfile.TemporaryDirectory()


def require(path, what):
    if not path.exists():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"needs {what}")


def require_hip_toolchain():
    require(HIP / "bin/hipcc", "the toolchain that scripts/install_hip_toolchain.sh assembles")


def compile_emulated(arch, sources=builder.SOURCES):
    """The bytes of a library."""
    require_hip_toolchain()
    with tempfile.TemporaryDirectory() as folder:
        files = builder.stage_sources(sources, Path(folder), hipify=True)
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
        subprocess.run(command, cwd=folder, env=os.environ | FAST_MALLOC, check=True)
        return Path(folder, "k.so").read_bytes()


def load_copy(code):
    """Each copy is a device of its own."""
    path = Path(_COPIES.name, f"{uuid.uuid4()}.so")
    path.write_bytes(code)
    return Library(path)


@functools.cache
def emulated_code(arch):
    path = Path(os.environ.get("TEST_BUILDS", _COPIES.name), arch)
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
