"""Finds, builds and loads the native kernels with each vendor's tools."""

import ctypes
import functools
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import torch

from vllm_rocm import cache_dir
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.envs import Env
from vllm_rocm.kernels.native import builder
from vllm_rocm.kernels.native.builder import BuildError, Toolchain
from vllm_rocm.kernels.native.library import Library
from vllm_rocm.logger import logger
from vllm_rocm.platforms import cuda, rocm

_FLAGS = ("-O3", "-std=c++17")


def toolchain(env: Env) -> Toolchain | None:
    """The one that suits the installed torch, or None if that is a CPU build."""
    if torch.version.hip:
        return Toolchain(
            runtime=f"hip{torch.version.hip.split('.')[0]}",
            compiler=_find_compiler("hipcc", env.rocm_path, _sdk_wheel(), Path("/opt/rocm")),
            # torch bundles a HIP runtime, and a second one would not know torch's streams.
            flags=(*_FLAGS, "-fPIC", "-fvisibility=hidden", "-no-hip-rt"),
            target_flag="--offload-arch={arch}",
            hipify=True,
        )
    if torch.version.cuda:
        return Toolchain(
            runtime=f"cuda{torch.version.cuda.split('.')[0]}",
            compiler=_find_compiler("nvcc", env.cuda_home, None, Path("/usr/local/cuda")),
            flags=(*_FLAGS, "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"),
            target_flag="-gencode=arch=compute_{number},code=sm_{number}",
            hipify=False,
        )
    return None


def _sdk_wheel() -> Path | None:
    """AMD's torch wheels bring a ROCm of their own, with the compiler that suits it."""
    spec = find_spec("_rocm_sdk_core")
    return Path(spec.origin).parent if spec and spec.origin else None


def _find_compiler(name: str, chosen: Path | None, wheel: Path | None, usual: Path) -> Path | None:
    """By their roots. The PATH comes between the last two, and only the chosen one is final."""
    roots = [chosen] if chosen else [wheel, None, usual]
    places = [root and root / "bin" for root in roots]
    found = next(filter(None, (shutil.which(name, path=place) for place in places)), None)
    return Path(found).absolute() if found else None


def prebuild_targets(env: Env) -> list[str]:
    """What installing builds for: PYTORCH_ROCM_ARCH, or else the cards that are here."""
    if (tools := toolchain(env)) is None or tools.compiler is None:
        return []
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = map(torch.cuda.get_device_properties, range(count))
    if torch.version.hip:
        named = env.rocm_archs or [card.gcnArchName for card in cards] or rocm.CARDS
        specs = map(rocm.for_arch, named)
    else:
        specs = map(cuda.describe, cards)
    return [spec.arch for spec in specs if spec.runs_native]


def prebuild(env: Env, folder: Path) -> Path:
    tools = toolchain(env)
    assert tools is not None
    return builder.build(tools, prebuild_targets(env), folder)


@functools.cache
def load(device: DeviceSpec, env: Env) -> Library:
    """Raises BuildError, with the reason, if there is no library to be had."""
    if (tools := toolchain(env)) is None:
        raise BuildError("this torch is a CPU build")
    folders = (builder.PREBUILT, cache_dir.stored(env, "native"))
    damaged = False
    for folder in folders:
        if path := builder.find_library(folder, tools.runtime, device.arch):
            try:
                return _open(path)
            except OSError as error:  # cut short, or built against a newer C library
                logger.warning("Building the native kernels again, for %s", error)
                damaged = True
    try:
        return _open(_build(tools, device, env, again=damaged))
    except OSError as error:
        raise BuildError(str(error)) from error


def build_if_missing(device: DeviceSpec, env: Env, meanwhile: Callable[[], None]) -> None:
    """`meanwhile` is called only if there is a compiler to wait for. Raises as `load` does."""
    if (tools := toolchain(env)) is None or tools.compiler is None:
        return
    find = functools.partial(builder.find_library, runtime=tools.runtime, arch=device.arch)
    if find(builder.PREBUILT) or find(cache_dir.stored(env, "native")):
        return
    if not find(cache_dir.writable(env, "native")):
        with ThreadPoolExecutor(1) as pool:
            building = pool.submit(_build, tools, device, env)
            meanwhile()
            building.result()


def _build(tools: Toolchain, device: DeviceSpec, env: Env, *, again: bool = False) -> Path:
    started = time.perf_counter()
    try:
        path = builder.build(tools, [device.arch], cache_dir.writable(env, "native"), again=again)
    except OSError as error:
        raise BuildError(str(error)) from error
    logger.info("The native kernels were ready in %.0f s", time.perf_counter() - started)
    return path


def _open(path: Path) -> Library:
    if torch.version.hip:
        _share_hip_runtime()
    return Library(path)


def _share_hip_runtime() -> None:
    """Our library links no runtime. Make the symbols of the one that torch mapped visible to it."""
    if (path := mapped_library("libamdhip64")) is None:
        raise BuildError("torch has not loaded libamdhip64")
    ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)


def mapped_library(name: str) -> Path | None:
    """The file of a library that this process has loaded, by the start of its name."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    paths = (Path(line.split(maxsplit=5)[-1]) for line in lines)
    return next((path for path in paths if path.name.startswith(name)), None)
