"""Turns the names of kernels into functions, with their launch shapes filled in."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from vllm_rocm import cache_dir
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.envs import Env
from vllm_rocm.kernels import onednn, scaled_mm
from vllm_rocm.kernels.interface import Kernels, KernelUse
from vllm_rocm.kernels.native import paged_attention, skinny_folded, skinny_fp8, skinny_gemm
from vllm_rocm.kernels.reference import attention, dense, experts, sampler
from vllm_rocm.platforms import native
from vllm_rocm.platforms.launch_shapes import launch_shapes
from vllm_rocm.platforms.site import (
    NATIVE,
    ONEDNN,
    SCALED_MM,
    STREAM,
    TORCH,
    Site,
    Size,
    serving,
    size_of,
)

Kernel = Callable[..., Any]

REFERENCES = Kernels(
    linear=dense.linear,
    fp8_linear=dense.fp8_linear,
    folded_linear=dense.folded_linear,
    quantize=dense.quantize,
    rms_norm=dense.rms_norm,
    rope_and_cache=dense.rope_and_cache,
    prefill_attention=attention.prefill_attention,
    decode_attention=attention.decode_attention,
    shared_prefix=attention.shared_prefix,
    silu_and_mul=dense.silu_and_mul,
    route=experts.route,
    experts=experts.experts,
    fp8_experts=experts.experts,
    sample=sampler.sample,
)
_LIBRARIES: dict[str, Kernel] = {ONEDNN: onednn.linear, SCALED_MM: scaled_mm.fp8_linear}


def bind(site: Site, name: str, device: DeviceSpec, use: KernelUse, env: Env) -> Kernel:
    """`name` is from `dispatch`, or from `launch_shapes`."""
    if name == TORCH:
        reference: Kernel = getattr(REFERENCES, site.operation)
        return reference
    if name in _LIBRARIES:
        return _LIBRARIES[name]
    if name.startswith(NATIVE):
        library = native.load(device, env)
        library.launches_early.value = _launches_early(device, env)
        return partial(_native_kernel(site.operation, name), library=library)
    kernel = _triton_kernels(device, env)[site.operation]
    if site.operation in use.experts:
        kernel = partial(kernel, shares=use.experts[site.operation].shares)
    shapes = launch_shapes(site, device, use, search=True)
    return partial(kernel, tiles=shapes[name]) if shapes else kernel


def bind_all(chosen: dict[Site, str], device: DeviceSpec, use: KernelUse, env: Env) -> Kernels:
    by_operation: dict[str, dict[Site, Kernel]] = {}
    for site, name in chosen.items():
        by_operation.setdefault(site.operation, {})[site] = bind(site, name, device, use, env)
    return replace(REFERENCES, **{op: _by_size(op, at) for op, at in by_operation.items()})


def _by_size(operation: str, kernels: dict[Site, Kernel]) -> Kernel:
    if len(set(kernels.values())) == 1:
        return next(iter(kernels.values()))

    @cache
    def kernel_for(size: Size) -> Kernel:
        return kernels[serving(list(kernels), operation, size)]

    return lambda *arguments: kernel_for(size_of(operation, arguments))(*arguments)


def weight_packer(chosen: dict[Site, str]) -> Callable[[Tensor], Tensor] | None:
    """What puts a GEMM's weight in the layout that its kernels like best, if they have one."""
    names = {name for site, name in chosen.items() if site.operation == "linear"}
    return onednn.pack if names == {ONEDNN} else None


def _launches_early(device: DeviceSpec, env: Env) -> bool:
    return device.launches_early and env.early_launch is not False


def _native_kernel(operation: str, name: str) -> Kernel:
    kind = "stream" if name == STREAM else "matrix"
    if operation == "linear":
        return partial(skinny_gemm.linear, entry_point=f"skinny_{kind}")
    if operation == "fp8_linear":
        return partial(skinny_fp8.fp8_linear, entry_point=f"skinny_fp8_{kind}")
    if operation == "folded_linear":
        return skinny_folded.folded_linear
    assert operation == "decode_attention", f"{operation} has no native kernel"
    return paged_attention.decode_attention


def _triton_kernels(device: DeviceSpec, env: Env) -> dict[str, Kernel]:
    import triton

    from vllm_rocm.kernels.triton.activation import quantize, silu_and_mul
    from vllm_rocm.kernels.triton.decode_attention import decode_attention
    from vllm_rocm.kernels.triton.early import EARLY
    from vllm_rocm.kernels.triton.experts import experts
    from vllm_rocm.kernels.triton.gemm import linear
    from vllm_rocm.kernels.triton.norm import rms_norm
    from vllm_rocm.kernels.triton.prefill_attention import prefill_attention
    from vllm_rocm.kernels.triton.rope import rope_and_cache
    from vllm_rocm.kernels.triton.routing import route
    from vllm_rocm.kernels.triton.sampler import sample
    from vllm_rocm.kernels.triton.shared_prefix import shared_prefix

    triton.knobs.language.default_fp_fusion = True  # the default, until Triton 3.10
    EARLY.clear()
    EARLY.update({"launch_pdl": True} if _launches_early(device, env) else {})
    if device.is_gpu and env.triton_cache_dir is None:
        # Without this, Triton would export the folder as if the user had chosen it.
        exporting, triton.knobs.propagate_env = triton.knobs.propagate_env, False
        triton.knobs.cache.dir = str(cache_dir.writable(env, "triton"))
        triton.knobs.propagate_env = exporting
    kernels: tuple[Kernel, ...] = (
        *(rms_norm, rope_and_cache, prefill_attention, decode_attention, silu_and_mul, sample),
        *(quantize, linear, route, experts, shared_prefix),
    )
    return {kernel.__name__: kernel for kernel in kernels} | {
        "fp8_experts": experts,
        "fp8_linear": linear,
    }
