"""Turns the name of a kernel into a function, with its launch shapes filled in."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm_rocm import cache_dir
from vllm_rocm.config import ModelShape
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.envs import Env
from vllm_rocm.kernels import onednn, tiles
from vllm_rocm.kernels.interface import Kernels
from vllm_rocm.kernels.reference import attention, dense, sampler
from vllm_rocm.platforms.dispatch import ONEDNN, TORCH

Kernel = Callable[..., Any]

REFERENCES = Kernels(
    linear=dense.linear,
    rms_norm=dense.rms_norm,
    rope_and_cache=dense.rope_and_cache,
    prefill_attention=attention.prefill_attention,
    decode_attention=attention.decode_attention,
    silu_and_mul=dense.silu_and_mul,
    sample=sampler.sample,
)


def bind(operation: str, name: str, device: DeviceSpec, shape: ModelShape, env: Env) -> Kernel:
    if name == TORCH:
        reference: Kernel = getattr(REFERENCES, operation)
        return reference
    if name == ONEDNN:
        return onednn.linear
    return _triton_kernels(device, shape, env)[operation]


def _triton_kernels(device: DeviceSpec, shape: ModelShape, env: Env) -> dict[str, Kernel]:
    import triton

    from vllm_rocm.kernels.triton.activation import silu_and_mul
    from vllm_rocm.kernels.triton.decode_attention import decode_attention
    from vllm_rocm.kernels.triton.norm import rms_norm
    from vllm_rocm.kernels.triton.prefill_attention import prefill_attention
    from vllm_rocm.kernels.triton.rope import rope_and_cache
    from vllm_rocm.kernels.triton.sampler import sample

    triton.knobs.language.default_fp_fusion = True  # the default, until Triton 3.10
    if device.is_gpu and env.triton_cache_dir is None:
        triton.knobs.cache.dir = str(cache_dir.writable(env, "triton"))
    return {
        "rms_norm": rms_norm,
        "rope_and_cache": rope_and_cache,
        "prefill_attention": partial(prefill_attention, tiles=tiles.prefill_tiles(device, shape)),
        "decode_attention": partial(decode_attention, tiles=tiles.decode_tiles(device, shape)),
        "silu_and_mul": silu_and_mul,
        "sample": sample,
    }
