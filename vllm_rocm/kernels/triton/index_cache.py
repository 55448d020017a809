"""The norm of an indexer's key, the rotation of its queries and key, and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import Angles
from vllm_rocm.kernels.latents import IndexNorm
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs
from vllm_rocm.kernels.triton.pointers import of_any_size
from vllm_rocm.kernels.triton.rope import pairing


@triton.jit(do_not_specialize_on_alignment=["places_ptr"])
def _index_cache(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    places_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    eps: float,
    key_stride: int,
    half_stride: tl.int64,
    block_stride: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ANGLES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, dim = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(SIZE))
    head, turns = tl.arange(0, triton.next_power_of_2(HEADS))[:, None], dim < 2 * ANGLES
    angle, partner, sign = pairing(dim, ANGLES, INTERLEAVED)
    cos = tl.load(cos_ptr + token * ANGLES + angle, turns, 1.0)
    sin = tl.load(sin_ptr + token * ANGLES + angle, turns, 0.0) * sign
    queries, inside = query_ptr + (token * HEADS + head) * SIZE, (head < HEADS) & turns
    query = tl.load(queries + dim, inside) * cos + tl.load(queries + partner, inside) * sin
    place, is_real, key_ptr = tl.load(places_ptr + token), dim < SIZE, key_ptr + token * key_stride
    key = tl.load(key_ptr + dim, is_real, 0.0).to(tl.float32)
    mean = tl.sum(key) / SIZE
    key = tl.where(is_real, key - mean, 0.0)
    scale = tl.rsqrt(tl.sum(key * key) / SIZE + eps)
    key = key * scale * tl.load(weight_ptr + dim, is_real) + tl.load(bias_ptr + dim, is_real)
    other = (tl.load(key_ptr + partner, turns, 0.0).to(tl.float32) - mean) * scale
    other *= tl.load(weight_ptr + partner, turns, 0.0)
    other += tl.load(bias_ptr + partner, turns, 0.0)
    tl.debug_barrier()  # other lanes read what this one overwrites
    tl.store(queries + dim, query, inside)
    half: tl.constexpr = SIZE // 2
    row = cache_ptr + place // BLOCK_SIZE * block_stride + place % BLOCK_SIZE * half
    tl.store(row + dim // half * half_stride + dim % half, key * cos + other * sin, is_real)


def index_cache(
    query: Tensor, key: Tensor, angles: Angles, cache: Tensor, places: Tensor, norm: IndexNorm
) -> None:
    _index_cache[(len(key),)](
        *(query, key, angles.cos, angles.sin, of_any_size(cache), places),
        *(norm.weight, norm.bias, norm.eps, key.stride(0), *cache.stride()[:2]),
        *(*query.shape[1:], angles.cos.shape[1], cache.shape[3], norm.interleaved),
        **EARLY,
    )
