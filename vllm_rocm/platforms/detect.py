"""Finds out which device this process has."""

import re
from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec

import torch

from vllm_rocm import envs
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.envs import Env
from vllm_rocm.kernels import other_blas
from vllm_rocm.logger import warn_once
from vllm_rocm.platforms import cpu, cuda, diagnosis, rocm, visibility
from vllm_rocm.version import __version__

_OLDEST = {"torch": (2, 10), "triton": (3, 6)}


def detect_device(env: Env) -> DeviceSpec:
    _require_recent("torch", torch.__version__)
    platform = "cpu"
    if env.target_device != "cpu" and torch.cuda.is_available():
        platform = "rocm" if torch.version.hip else "cuda"
    if env.target_device not in (None, platform):
        raise RuntimeError(
            f"VLLM_TARGET_DEVICE is {env.target_device}, but torch {torch.__version__} sees no "
            "such device"
        )
    if platform == "cpu":
        for fault in diagnosis.faults(envs.visibility()) if env.target_device is None else ():
            warn_once(f"Running on the CPU. {fault}")
        device = cpu.describe(env.triton_interpret)
    else:
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        device = (rocm if platform == "rocm" else cuda).describe(properties)
    if platform == "rocm":
        diagnosis.require_torch_kernels(device.arch)
    if device.times_both_blas and other_blas.is_chosen_by_user():
        device = replace(device, times_both_blas=False)
    if device.runs_triton and find_spec("triton") is None:
        warn_once("Triton is not installed, so its kernels give way to the slower references")
        return replace(device, runs_triton=False)
    if device.runs_triton:
        import triton

        _require_recent("triton", triton.__version__)
    return device


def is_rocm() -> bool:
    return bool(torch.version.hip)


def gpu_count(env: Env) -> int:
    """Raises if the variables that hide GPUs contradict each other."""
    if env.target_device == "cpu":
        return 0
    if is_rocm() and (conflicts := visibility.conflicts(envs.visibility())):
        raise ValueError(conflicts[0])
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def only_gpus(ordinals: Iterable[int]) -> dict[str, str | None]:
    """Changes to the environment that leave a child only these of the GPUs in sight."""
    return visibility.narrowed(envs.visibility(), ordinals, rocm=is_rocm())


def show_gpus_to_ray() -> None:
    """Before Ray is imported, for it reads the variables then."""
    if is_rocm() or visibility.ROCR in envs.visibility():
        gpu_count(envs.read())  # refuses lists that contradict each other
        envs.change(visibility.for_ray(envs.visibility()))


def keep_gpus_from_ray() -> None:
    """On ROCm Ray narrows HIP's list alone, and an inherited list of CUDA's would contradict it."""
    if is_rocm() and visibility.HIP in envs.visibility():
        envs.change({visibility.CUDA: None})


def claim_device(env: Env, ordinal: int, ranks_on_host: int) -> DeviceSpec:
    """For a rank's own process: that GPU, or its share of the CPU."""
    if not (count := gpu_count(env)):
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks_on_host))
    elif ordinal == visibility.NO_GPU:
        raise ValueError(visibility.UNASSIGNED)
    elif ordinal < count:
        torch.cuda.set_device(ordinal)
    else:
        hidden = "".join(f", with {name}={value}" for name, value in envs.visibility().items())
        raise ValueError(
            f"A rank needs GPU {ordinal}, but this host shows only {count}{hidden}. Lower "
            "tensor_parallel_size, or span hosts with distributed_executor_backend='ray'."
        )
    return detect_device(env)


def versions() -> dict[str, str]:
    found = {"vllm_rocm": __version__, "torch": str(torch.__version__)}
    if runtime := torch.version.hip or torch.version.cuda:
        found["hip" if torch.version.hip else "cuda"] = runtime
    if find_spec("triton"):
        import triton

        found["triton"] = triton.__version__
    return found


def _require_recent(package: str, version: str) -> None:
    """By the first two numbers: AMD's builds are named like 2.10.0a0+git1234."""
    oldest = _OLDEST[package]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        raise RuntimeError(f"vllm_rocm needs {package} {oldest[0]}.{oldest[1]}+, found {version}")
