"""NVIDIA cards, which run the same kernels as AMD's."""

from typing import Any

import torch

from vllm_rocm.device_spec import DeviceSpec


def describe(properties: Any) -> DeviceSpec:
    capability = properties.major * 10 + properties.minor
    runtime = tuple(map(int, (torch.version.cuda or "0").split(".")))
    takes_blocks = capability == 90 and runtime >= (12, 9)
    return DeviceSpec(
        platform="cuda",
        name=properties.name,
        arch=f"sm_{capability}",
        memory_bytes=properties.total_memory,
        compute_units=properties.multi_processor_count,
        wave_width=32,
        lds_bytes=properties.shared_memory_per_block_optin,
        matrix_instructions="mma" if capability >= 80 else None,
        fp8_format="e4m3fn" if capability >= 89 else None,
        scaled_mm=("channel",) * (capability >= 89) + ("block",) * takes_blocks,
        has_bfloat16=capability >= 80,
        runs_native=capability >= 80,
        runs_triton=capability >= 80,
        runs_fused_attention=capability >= 80,
        launches_early=capability >= 90,
        shares_host_memory=bool(properties.is_integrated),
    )
