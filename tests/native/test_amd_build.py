"""The shipped sources, through the shipped builder and a real HIP compiler, for every target."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import CDLL
from dataclasses import replace

import pytest
import torch

from benchmarks.counts.machine_code import HIP, llvm
from benchmarks.counts.native_kernels import kernels_of
from tests.support.counts import amd_library
from tests.support.native import require_hip_toolchain
from vllm_rocm import envs
from vllm_rocm.kernels.native import builder
from vllm_rocm.platforms import native, rocm

pytestmark = [pytest.mark.targets, pytest.mark.xdist_group("amd_build")]

INSTRUCTIONS = {
    "mfma": {"Half": r"v_mfma_f32_16x16x\d+_?f16", "BFloat16": r"v_mfma_f32_16x16x\d+_?bf16"},
    "wmma": {"Half": "v_wmma_f32_16x16x16_f16", "BFloat16": "v_wmma_f32_16x16x16_bf16"},
}
KERNEL_COUNTS = {
    "paged_attention": 16,
    "latent_attention": 8,
    "merge_parts": 8,
    "skinny_stream": 6,
    "skinny_matrix": 2,
    "skinny_folded": 4,
    "skinny_experts": 8,
    "skinny_widening": 2,
    "skinny_fp8": 2,
    "skinny_fp8_stream": 4,
    "packed_stream": 14,
    "packed_matrix": 14,
    "packed_widen": 14,
    "all_reduce": 12,
}


@pytest.fixture(scope="module", autouse=True)
def _rocm_torch():
    require_hip_toolchain()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.version, "hip", "7.1.0")
        yield


@pytest.fixture(scope="module")
def library():
    return amd_library()


@pytest.mark.parametrize("arch", rocm.CARDS)
def test_every_kernel_fits_never_spills_and_has_its_matrix_instructions(library, arch):
    card, kernels = rocm.CARDS[arch], kernels_of(library, arch)
    counts = {kind: sum(f"{kind}I" in name for name in kernels) for kind in KERNEL_COUNTS}
    assert counts == KERNEL_COUNTS
    assert len(kernels) == sum(counts.values())
    for name, kernel in kernels.items():
        notes, code = kernel.notes, kernel.listing
        spills = ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size")
        assert [notes[key] for key in spills] == ["0"] * 3, name
        assert int(notes["group_segment_fixed_size"]) <= card.lds_bytes, name
        assert int(notes["wavefront_size"]) == card.wave_width, name
        if "skinny_fp8I" in name:
            found = re.search(rf"v_{card.matrix_instructions}_f32_16x16x\d+_fp8_fp8", code)
            assert found if card.fp8_format else "global_load" not in code, name
        elif re.search("(_attention|skinny_matrix|skinny_widening|packed_matrix)I", name):
            if card.matrix_instructions:
                dtype = "Half" if "4Half" in name else "BFloat16"
                assert re.search(INSTRUCTIONS[card.matrix_instructions][dtype], code), name
            else:
                assert "global_load" not in code, f"{name} should be a stub"
        else:
            assert "global_load" in code, name


LOAD_AND_LAUNCH = """
import ctypes, sys, torch
from vllm_rocm import envs
from vllm_rocm.kernels.native.library import NativeError
from vllm_rocm.kernels.native.skinny_gemm import linear
from vllm_rocm.platforms import native, rocm

ctypes.CDLL(sys.argv[1], mode=ctypes.RTLD_LOCAL)  # as torch does with the one that it bundles
torch.version.hip = "7.1.0"
library = native.load(rocm.for_arch("gfx942"), envs.read({"VLLM_CACHE_ROOT": sys.argv[2]}))
x = torch.ones(1, 8, dtype=torch.float16)
for entry_point in ("skinny_stream", "skinny_matrix"):
    try:
        linear(x, x, None, library=library, entry_point=entry_point)
    except NativeError as error:
        print(error.code)
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_library_loads_beside_a_real_runtime_and_a_launch_finds_no_device(library, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(HIP / "runtime/lib/libstdc++.so.6"))  # a newer one
    assert "amdhip" not in llvm("llvm-readelf", "--needed-libs", library)
    arguments = [HIP / "runtime/lib/libamdhip64.so", library.parents[2]]
    printed = subprocess.check_output(
        [sys.executable, "-c", LOAD_AND_LAUNCH, *arguments], text=True
    )
    assert printed.split() == ["100", "100"]


def test_a_library_serves_only_its_own_targets_and_runtime(library):
    assert all(builder.find_library(library.parent, "hip7", arch) == library for arch in rocm.CARDS)
    for runtime, arch in [
        ("hip7", "gfx1101"),
        ("hip7", "gfx908"),
        ("hip7", "gfx110"),
        ("hip6", "gfx942"),
    ]:
        assert builder.find_library(library.parent, runtime, arch) is None


def test_builds_at_the_same_time_compile_once(tmp_path, monkeypatch):
    builder.source_hash()  # it is cached, so it must see all the sources
    # Without the kernels, which are slow to compile. The damaged library's test has them.
    shutil.copytree(builder.SOURCES / "common", tmp_path / "csrc/common")
    monkeypatch.setattr(builder, "SOURCES", tmp_path / "csrc")
    counting = tmp_path / "hipcc"
    counting.write_text(f'#!/bin/sh\necho run >>{tmp_path}/runs\nexec {HIP}/bin/hipcc "$@"\n')
    counting.chmod(0o755)
    tools = replace(native.toolchain(envs.read()), compiler=counting)
    with ThreadPoolExecutor(3) as pool:
        paths = set(
            pool.map(lambda _: builder.build(tools, ["gfx1101"], tmp_path / "lib"), range(3))
        )
    assert paths == {path for path in (tmp_path / "lib").iterdir() if path.suffix != ".lock"}
    each_file_and_the_link = len(list(builder.SOURCES.rglob("*.cu"))) + 1
    assert (tmp_path / "runs").read_text() == "run\n" * each_file_and_the_link


def test_other_work_is_done_while_the_library_builds_and_only_then(tmp_path):
    (waits := tmp_path / "bin/hipcc").parent.mkdir()
    signal = tmp_path / "meanwhile"
    waits.write_text(
        f"#!/bin/sh\nfor _ in $(seq 300); do [ -e {signal} ] && exec touch kernels.so; sleep 0.1; "
        "done; exit 1\n"
    )
    waits.chmod(0o755)
    env = envs.read({"ROCM_PATH": str(tmp_path), "VLLM_CACHE_ROOT": str(tmp_path)})
    native.build_if_missing(rocm.for_arch("gfx1103"), env, signal.touch)
    assert builder.find_library(tmp_path / "vllm_rocm/native", "hip7", "gfx1103")
    native.build_if_missing(rocm.for_arch("gfx1103"), env, pytest.fail)


def test_a_damaged_library_is_built_again(tmp_path, monkeypatch):
    env = envs.read({"ROCM_PATH": str(HIP), "VLLM_CACHE_ROOT": str(tmp_path)})
    (leaves_it_empty := tmp_path / "hipcc").write_text("#!/bin/sh\n: >kernels.so\n")
    leaves_it_empty.chmod(0o755)
    tools = replace(native.toolchain(env), compiler=leaves_it_empty)
    path = builder.build(tools, ["gfx1103"], tmp_path / "vllm_rocm/native")
    monkeypatch.setattr(
        native,
        "_open",
        lambda file: llvm("llvm-readelf", "-h", file) if file.stat().st_size else CDLL(file),
    )
    assert "ELF" in native.load(rocm.for_arch("gfx1103"), env)
    assert path.stat().st_size


def test_a_failed_build_shows_the_compilers_words_and_leaves_nothing(tmp_path):
    tools = native.toolchain(envs.read({"ROCM_PATH": str(HIP)}))
    with pytest.raises(builder.BuildError, match=r"error: .*gfx1"):
        builder.build(tools, ["gfx1"], tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}
