"""Query and key norm, rotary embedding and the cache write, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import Angles, RopeParams
from vllm_rocm.kernels.encodings import fp8
from vllm_rocm.kernels.tiles import power_of_two
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs
from vllm_rocm.kernels.triton.fp8 import in_range, narrow
from vllm_rocm.kernels.triton.pointers import of_any_size

_HEADS_PER_PROGRAM = 16


# The places of several tables are rows of one tensor, which begin anywhere.
@triton.jit(do_not_specialize_on_alignment=["places_ptr"])
def _rope_and_cache(
    qkv_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_factor_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    places_ptr: tl.tensor,
    query_weight_ptr: tl.tensor,
    key_weight_ptr: tl.tensor,
    eps: float,
    weight_offset: float,
    key_scale: float,
    value_scale: float,
    values_offset: tl.int64,
    block_stride: int,
    token_stride: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_ALONE: tl.constexpr,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    NARROW: tl.constexpr,
    FNUZ: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
) -> None:
    all_heads: tl.constexpr = HEADS + (1 if KEY_ALONE else 2 * KV_HEADS)
    per_token: tl.constexpr = (all_heads + TILE_HEADS - 1) // TILE_HEADS
    token = (tl.program_id(0) // per_token).to(tl.int64)
    head = (tl.program_id(0) % per_token * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    dim = tl.arange(0, TILE_HALF)[None, :]
    inside = (head < all_heads) & (dim < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    if INTERLEAVED:
        first_at, second_at = 2 * dim, 2 * dim + 1
    elif ANGLES == HALF:
        first_at, second_at = dim, dim + HALF
    else:  # the dimensions that do not turn are paired too, at an angle of 0
        first_at = dim + tl.where(dim < ANGLES, 0, ANGLES)
        second_at = dim + tl.where(dim < ANGLES, ANGLES, HALF)
    if query_weight_ptr is not None:
        first_gain = _weight(query_weight_ptr, key_weight_ptr, is_query, first_at, dim < HALF)
        second_gain = _weight(query_weight_ptr, key_weight_ptr, is_query, second_at, dim < HALF)
    wait_for_inputs()
    source = qkv_ptr + (token * token_stride + head * (2 * HALF))
    raw_first = tl.load(source + first_at, mask=inside, other=0.0).to(tl.float32)
    raw_second = tl.load(source + second_at, mask=inside, other=0.0).to(tl.float32)
    if cos_ptr is not None:
        cos = tl.load(cos_ptr + token * ANGLES + dim, mask=dim < ANGLES, other=1.0)
        sin = tl.load(sin_ptr + token * ANGLES + dim, mask=dim < ANGLES, other=0.0)
    place = tl.load(places_ptr + token)
    if NARROW:  # a key answers for its head's value too
        is_key = ~is_query & ~is_value
        partner = source + KV_HEADS * (2 * HALF)
        value_first = tl.load(partner + first_at, mask=inside & is_key, other=0.0).to(tl.float32)
        value_second = tl.load(partner + second_at, mask=inside & is_key, other=0.0).to(tl.float32)
        if NORMS_VALUES:
            scale = _inverse_rms(value_first, value_second, 2 * HALF, eps)
            value_first, value_second = value_first * scale, value_second * scale

    first, second = raw_first, raw_second
    if query_weight_ptr is not None:
        scale = _inverse_rms(first, second, 2 * HALF, eps)
        if NORMS_VALUES:
            raw_first, raw_second = first * scale, second * scale
        first *= scale * (first_gain + weight_offset)
        second *= scale * (second_gain + weight_offset)
    if cos_ptr is not None:
        first, second = first * cos - second * sin, second * cos + first * sin
    first, second = tl.where(is_value, raw_first, first), tl.where(is_value, raw_second, second)

    factor = 1.0 if query_factor_ptr is None else tl.load(query_factor_ptr + token)
    tl.store(source + first_at, first * factor, mask=inside & is_query)
    tl.store(source + second_at, second * factor, mask=inside & is_query)
    if NARROW:
        inverse = tl.where(is_value, 1 / value_scale, 1 / key_scale)
        first, second = first * inverse, second * inverse
        fits = in_range(first, FNUZ) & in_range(value_first * (1 / value_scale), FNUZ)
        fits &= in_range(second, FNUZ) & in_range(value_second * (1 / value_scale), FNUZ)
        spoilt = tl.max((inside & is_key & ~fits).to(tl.int32), 1)[:, None] > 0
        first = narrow(tl.where(spoilt, float("nan"), first), FNUZ)
        second = narrow(tl.where(spoilt, float("nan"), second), FNUZ)
    if KEY_ALONE:
        row = cache_ptr + (place // BLOCK_SIZE * block_stride + place % BLOCK_SIZE * HALF)
        is_stored, row = inside & ~is_query, row + 0 * head
        tl.store(row + (first_at // HALF * values_offset + first_at % HALF), first, is_stored)
        tl.store(row + (second_at // HALF * values_offset + second_at % HALF), second, is_stored)
    elif cache_ptr is not None:
        kv_head = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS)
        in_block = (kv_head * BLOCK_SIZE + place % BLOCK_SIZE) * (2 * HALF)
        block_at = is_value.to(tl.int64) * values_offset + place // BLOCK_SIZE * block_stride
        target = cache_ptr + (block_at + in_block)
        tl.store(target + first_at, first, mask=inside & ~is_query)
        tl.store(target + second_at, second, mask=inside & ~is_query)


@triton.jit
def _inverse_rms(first: tl.tensor, second: tl.tensor, size: tl.constexpr, eps: float) -> tl.tensor:
    return tl.rsqrt(tl.sum(first * first + second * second, 1) / size + eps)[:, None]


@triton.jit
def pairing(dim: tl.tensor, ANGLES: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tuple:
    """Each dimension's angle, the dimension that it turns with, and the sign of its sine."""
    if INTERLEAVED:
        angle, partner, is_first = dim // 2, dim ^ 1, dim % 2 == 0
    else:
        angle, partner, is_first = dim % ANGLES, (dim + ANGLES) % (2 * ANGLES), dim < ANGLES
    return angle, partner, tl.where(is_first, -1.0, 1.0)


@triton.jit
def _weight(
    query_ptr: tl.tensor, key_ptr: tl.tensor, is_query: tl.tensor, at: tl.tensor, real: tl.tensor
) -> tl.tensor:
    query, key = tl.load(query_ptr + at, mask=real), tl.load(key_ptr + at, mask=real)
    return tl.where(is_query, query, key).to(tl.float32)


def rope_and_cache(
    qkv: Tensor, angles: Angles | None, cache: Tensor | None, places: Tensor, params: RopeParams
) -> None:
    (tokens, all_heads, size), norm = qkv.shape, params.norm
    assert qkv.stride()[1:] == (size, 1)
    kv_heads, block_size = (0, 1) if cache is None else cache.shape[2:4]
    key_alone = cache is not None and cache.shape[4] < size
    tile_heads = _HEADS_PER_PROGRAM if size <= 128 else _HEADS_PER_PROGRAM // 4
    _rope_and_cache[(tokens * -(-all_heads // tile_heads),)](
        qkv,
        *(angles or (None, None, None)),
        None if cache is None else of_any_size(fp8.as_bytes(cache)),
        places,
        *((norm.query_weight, norm.key_weight) if norm else (None, None)),
        *((norm.eps, norm.offset) if norm else (0.0, 0.0)),
        *params.cache_scales,
        *((0, 0) if cache is None else cache.stride()[:2]),
        qkv.stride(0),
        HEADS=all_heads - (1 if key_alone else 2 * kv_heads),
        KV_HEADS=kv_heads,
        KEY_ALONE=key_alone,
        HALF=size // 2,
        ANGLES=angles.cos.shape[1] if angles else size // 2,
        BLOCK_SIZE=block_size,
        INTERLEAVED=params.interleaved,
        NORMS_VALUES=norm is not None and norm.of_values,
        NARROW=cache is not None and cache.itemsize == 1,
        FNUZ=cache is not None and cache.dtype == fp8.FNUZ,
        TILE_HEADS=tile_heads,
        TILE_HALF=power_of_two(size // 2),
        **EARLY,
    )
