"""The norm of a token's latent, the rotation of its queries and key, and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import Angles
from vllm_rocm.kernels.encodings import fp8
from vllm_rocm.kernels.latents import LatentNorm
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs
from vllm_rocm.kernels.triton.fp8 import narrow
from vllm_rocm.kernels.triton.pointers import of_any_size
from vllm_rocm.kernels.triton.rope import pairing


@triton.jit(do_not_specialize=["kv_stride"], do_not_specialize_on_alignment=["places_ptr"])
def _latent_cache(
    turned_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    places_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    eps: float,
    latent_scale: float,
    key_scale: float,
    token_stride: int,
    head_stride: int,
    kv_stride: int,
    half_stride: tl.int64,
    block_stride: int,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ANGLES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FNUZ: tl.constexpr,
) -> None:
    token, dim = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(RANK))
    weight = tl.load(weight_ptr + dim, mask=dim < RANK).to(tl.float32)
    wait_for_inputs()
    at = tl.arange(0, triton.next_power_of_2(2 * ANGLES))
    head, is_real = tl.arange(0, triton.next_power_of_2(HEADS))[:, None], at < 2 * ANGLES
    kv, place = kv_ptr + token * kv_stride, tl.load(places_ptr + token)
    key = tl.load(kv + RANK + at, is_real).to(tl.float32)
    if cos_ptr is not None:
        angle, partner, sign = pairing(at, ANGLES, INTERLEAVED)
        cos = tl.load(cos_ptr + token * ANGLES + angle, is_real)
        sin = tl.load(sin_ptr + token * ANGLES + angle, is_real) * sign
        queries = turned_ptr + token * token_stride + head * head_stride
        inside = (head < HEADS) & is_real
        query, other = tl.load(queries + at, mask=inside), tl.load(queries + partner, mask=inside)
        key = key * cos + tl.load(kv + RANK + partner, is_real) * sin
    latent = tl.load(kv + dim, mask=dim < RANK, other=0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * weight
    if cos_ptr is not None:
        query = query * cos + other * sin
        tl.debug_barrier()  # other lanes read what this one overwrites
        tl.store(queries + at, query, mask=inside)

    if cache_ptr.dtype.element_ty == tl.int8:
        latent, key = narrow(latent / latent_scale, FNUZ), narrow(key / key_scale, FNUZ)
    half: tl.constexpr = RANK // 2
    row = cache_ptr + place // BLOCK_SIZE * block_stride + place % BLOCK_SIZE * (half + ANGLES)
    tl.store(row + dim // half * half_stride + dim % half, latent, mask=dim < RANK)
    tl.store(row + at // ANGLES * half_stride + half + at % ANGLES, key, mask=is_real)


def latent_cache(
    turned: Tensor,
    kv: Tensor,
    angles: Angles | None,
    cache: Tensor,
    places: Tensor,
    norm: LatentNorm,
) -> None:
    turns = (None, None) if angles is None else (angles.cos, angles.sin)
    _latent_cache[(len(kv),)](
        *(turned, kv, *turns, of_any_size(fp8.as_bytes(cache)), places),
        *(norm.weight, norm.eps, *norm.cache_scales),
        *(*turned.stride()[:2], kv.stride(0), *cache.stride()[:2]),
        HEADS=turned.shape[1],
        RANK=len(norm.weight),
        ANGLES=turned.shape[2] // 2,
        BLOCK_SIZE=cache.shape[3],
        INTERLEAVED=norm.interleaved,
        FNUZ=cache.dtype == fp8.FNUZ,
        **EARLY,
    )
