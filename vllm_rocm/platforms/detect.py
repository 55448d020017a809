"""Finds out which device this process has."""

import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.envs import Env
from vllm_rocm.logger import warn_once
from vllm_rocm.platforms import cpu, cuda, rocm

AMD_DRIVER = Path("/dev/kfd")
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
        if env.target_device is None and AMD_DRIVER.exists():
            warn_once(f"This machine has an AMD GPU, but torch {torch.__version__} cannot use it")
        device = cpu.describe(env.triton_interpret)
    else:
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        device = (rocm if platform == "rocm" else cuda).describe(properties)
    if device.runs_triton and find_spec("triton") is None:
        warn_once("Triton is not installed, so its kernels give way to the slower references")
        return replace(device, runs_triton=False)
    if device.runs_triton:
        import triton

        _require_recent("triton", triton.__version__)
    return device


def _require_recent(package: str, version: str) -> None:
    """By the first two numbers: AMD's builds are named like 2.10.0a0+git1234."""
    oldest = _OLDEST[package]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        raise RuntimeError(f"vllm_rocm needs {package} {oldest[0]}.{oldest[1]}+, found {version}")
