"""The CPU, which runs the references."""

import os
import platform
from pathlib import Path

import torch

from vllm_rocm.device_spec import DeviceSpec


def describe(interprets_triton: bool) -> DeviceSpec:
    cpu_info = Path("/proc/cpuinfo")
    features = set(cpu_info.read_text().split()) if cpu_info.exists() else set()
    # Without these instructions torch emulates bfloat16, slower than float32.
    has_bfloat16 = bool(features & {"avx512_bf16", "amx_bf16", "bf16"})
    return DeviceSpec(
        platform="cpu",
        name="CPU",
        arch=platform.machine(),
        memory_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        has_bfloat16=has_bfloat16,
        runs_triton=interprets_triton,
        runs_onednn="avx2" in features and hasattr(torch.ops.mkldnn, "_linear_pointwise"),
    )
