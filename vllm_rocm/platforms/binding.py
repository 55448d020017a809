"""Turns the names of kernels into functions, with their launch shapes filled in."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from vllm_rocm import cache_dir
from vllm_rocm.config import ModelShape
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.envs import Env
from vllm_rocm.kernels import onednn, tiles
from vllm_rocm.kernels.interface import AttentionParams, Kernels, PagedBatch
from vllm_rocm.kernels.native import paged_attention, skinny_gemm
from vllm_rocm.kernels.reference import attention, dense, sampler
from vllm_rocm.platforms import native
from vllm_rocm.platforms.dispatch import MATRIX, NATIVE, ONEDNN, STREAM, TORCH, Site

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
    """`name` is from `dispatch`. Triton attention may add one of its searched tiles after a /."""
    if name == TORCH:
        reference: Kernel = getattr(REFERENCES, operation)
        return reference
    if name == ONEDNN:
        return onednn.linear
    if name == NATIVE:
        return partial(paged_attention.decode_attention, library=native.load(device, env))
    if name in (STREAM, MATRIX):
        entry_point = "skinny_stream" if name == STREAM else "skinny_matrix"
        return partial(
            skinny_gemm.linear, library=native.load(device, env), entry_point=entry_point
        )
    kernel = _triton_kernels(device, env)[operation]
    if not operation.endswith("attention"):
        return kernel
    if searched := name.partition("/")[2]:
        return partial(kernel, tiles=tiles.searched_tiles(operation, device, shape)[searched])
    return partial(kernel, tiles=tiles.default_tiles(operation, device, shape))


def bind_all(chosen: dict[Site, str], device: DeviceSpec, shape: ModelShape, env: Env) -> Kernels:
    pairs = {(site.operation, name) for site, name in chosen.items()}
    bound = {pair: bind(*pair, device, shape, env) for pair in pairs}
    at = {site: bound[site.operation, name] for site, name in chosen.items()}
    general = {site.operation: kernel for site, kernel in at.items() if not site.rows[1]}
    narrow = {
        (site.operation, rows, site.weight): kernel
        for site, kernel in at.items()
        for rows in range(site.rows[0], site.rows[1] + 1)
    }

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        key: Any = ("linear", x.shape[0], weight.shape)
        return narrow.get(key, general["linear"])(x, weight, bias)

    def decode_attention(
        query: Tensor, cache: Tensor, batch: PagedBatch, params: AttentionParams, out: Tensor
    ) -> None:
        key = ("decode_attention", batch.num_decodes, None)
        narrow.get(key, general["decode_attention"])(query, cache, batch, params, out)

    return replace(Kernels(**general), linear=linear, decode_attention=decode_attention)


def weight_packer(chosen: dict[Site, str]) -> Callable[[Tensor], Tensor] | None:
    """What puts a GEMM's weight in the layout that its kernels like best, if they have one."""
    names = {name for site, name in chosen.items() if site.operation == "linear"}
    return onednn.pack if names == {ONEDNN} else None


def _triton_kernels(device: DeviceSpec, env: Env) -> dict[str, Kernel]:
    import triton

    from vllm_rocm.kernels.triton.activation import silu_and_mul
    from vllm_rocm.kernels.triton.decode_attention import decode_attention
    from vllm_rocm.kernels.triton.norm import rms_norm
    from vllm_rocm.kernels.triton.prefill_attention import prefill_attention
    from vllm_rocm.kernels.triton.rope import rope_and_cache
    from vllm_rocm.kernels.triton.sampler import sample

    triton.knobs.language.default_fp_fusion = True  # the default, until Triton 3.10
    if device.is_gpu and env.triton_cache_dir is None:
        # Without this, Triton would export the folder as if the user had chosen it.
        exporting, triton.knobs.propagate_env = triton.knobs.propagate_env, False
        triton.knobs.cache.dir = str(cache_dir.writable(env, "triton"))
        triton.knobs.propagate_env = exporting
    kernels = (rms_norm, rope_and_cache, prefill_attention, decode_attention, silu_and_mul, sample)
    return {kernel.__name__: kernel for kernel in kernels}
