"""Counts the native kernels, in a library that the shipped builder made."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import get_args
from unittest.mock import patch

import torch

from benchmarks.counts.count import Count, figures
from benchmarks.counts.machine_code import HIP, MachineCode, kernels_in, llvm
from vllm_rocm import envs
from vllm_rocm.kernels.encodings.coded import Code
from vllm_rocm.platforms import native

_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"


def build(archs: Sequence[str], folder: Path, rocm: Path = HIP) -> Path:
    env = envs.read({"ROCM_PATH": str(rocm), "PYTORCH_ROCM_ARCH": ";".join(archs)})
    with patch.object(torch.version, "hip", "7.1.0"):
        return native.prebuild(env, folder)


@cache
def kernels_of(library: Path, arch: str) -> dict[str, MachineCode]:
    code_objects = []
    with tempfile.TemporaryDirectory() as folder:
        whole, one, code = (Path(folder, name) for name in ("whole", "one", "code"))
        llvm("llvm-objcopy", f"--dump-section=.hip_fatbin={whole}", library, f"{folder}/copy")
        for bundle in whole.read_bytes().split(_BUNDLE)[1:]:  # one for each source file
            one.write_bytes(_BUNDLE + bundle)
            options = f"--type=o --unbundle --targets=hipv4-amdgcn-amd-amdhsa--{arch}"
            llvm("clang-offload-bundler", *options.split(), f"--input={one}", f"--output={code}")
            code_objects.append(code.read_bytes())
    return {name: kernel for each in kernels_in(code_objects) for name, kernel in each.items()}


def count_native(library: Path, arch: str) -> Iterator[Count]:
    """They load weights and the cache non-temporally, and nothing else. Stubs are left out."""
    kernels = kernels_of(library, arch)
    names = llvm("llvm-cxxfilt", *kernels).replace("(anonymous namespace)::", "").splitlines()
    for spelt, code in zip(names, kernels.values(), strict=True):
        spelt = re.sub(r"\(Code\)(\d)", lambda number: get_args(Code)[int(number[1])], spelt)
        name, variant = re.match(r"(?:void )?([\w:]+)([^(]*)", spelt).groups()
        if not re.search(r"(global|buffer|flat)_(load|store)", code.listing):
            continue
        multiplies = code.loop.once_bytes or code.multiplies_matrices
        kind = "attention" if "attention" in name else "gemm" if multiplies else "other"
        kind = "packed" if kind == "gemm" and "packed" in name else kind
        size = re.search(r"\b(64|128|256|512)\b", variant) if kind == "attention" else None
        lane_bytes = 0 if kind == "other" else code.loop.once_bytes or code.loop.wide_bytes
        yield Count(
            compiler="native",
            kernel=name,
            variant=variant,
            models=[],
            kind=kind,
            head_size=512 + 64 if "latent" in name else size and int(size[1]),
            default=True,
            **figures(arch, code, lane_bytes),
        )
