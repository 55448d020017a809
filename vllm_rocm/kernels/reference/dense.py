"""The operations that treat each token by itself."""

import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels import fp8 as formats
from vllm_rocm.kernels.fp8 import Matrix, Scaled
from vllm_rocm.kernels.interface import Angles, FoldedNorm, RopeParams


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On a GPU this is the vendor's library."""
    return functional.linear(x, weight, bias)


def fp8_linear(x: Matrix, weight: Scaled, bias: Tensor | None) -> Tensor:
    """x may be quantized or not."""
    out = formats.widened(x) @ weight.widened().T
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def folded_linear(
    x: Tensor, weight: Matrix, bias: Tensor | None, norm: FoldedNorm | None, gated: bool
) -> Tensor:
    """One token's `rms_norm`, GEMM and, if `gated`, `silu_and_mul`. Nothing between is rounded.

    With no norm, the weight is FP8 and it is not gated: all that it saves is the quantizing.
    """
    if norm is not None and norm.residual is not None:
        x = torch.add(x, norm.residual, out=norm.stream)
    wide = x.float() if norm is None else _normalize(x.float(), norm.weight, norm.eps)
    out = wide @ formats.widened(weight).T
    out = out if bias is None else out.add_(bias)
    return formats.widened(silu_and_mul(out, None) if gated else out).to(x.dtype)


def quantize(x: Tensor, fp8: Fp8Config) -> Scaled:
    """With a scale for each token, or for each 128 of its numbers."""
    out, result = formats.empty_activations(x, x.shape[1], fp8), formats.quantize_blocks(x, 1, fp8)
    out.values.copy_(result.values)
    out.scales.copy_(result.scales)
    return out


def quantized(x: Tensor, fp8: Fp8Config | None) -> Matrix:
    return quantize(x, fp8) if fp8 else x


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, fp8: Fp8Config | None
) -> Matrix:
    """With a residual, x is first added to it in place, and the sum is what is normalized."""
    if residual is not None:
        x = residual.add_(x)
    return quantized(_normalize(x.float(), weight, eps).to(x.dtype), fp8)


def silu_and_mul(x: Tensor, fp8: Fp8Config | None) -> Matrix:
    """x is [tokens, gate and up]."""
    gate, up = x.chunk(2, dim=-1)
    return quantized(functional.silu(gate).mul_(up), fp8)


def rope_and_cache(
    qkv: Tensor, angles: Angles | None, cache: Tensor, places: Tensor, params: RopeParams
) -> None:
    """Rotate the queries in place, and write the rotated keys and the values to the cache.

    qkv is [tokens, query, key and value heads, size], and a place is an int64: block * block size
    + offset. With no angles, nothing is rotated.

    If a head's key or value does not fit in an FP8 cache, that whole key becomes NaN. Attention
    looks for NaN there, so the request fails rather than go on with clipped numbers.
    """
    kv_heads, block_size = cache.shape[2:4]
    heads = qkv.shape[1] - 2 * kv_heads
    x = qkv[:, : heads + kv_heads].float()
    if (norm := params.norm) is not None:
        query = _normalize(x[:, :heads], norm.query_weight, norm.eps)
        x = torch.cat([query, _normalize(x[:, heads:], norm.key_weight, norm.eps)], dim=1)
    if angles is not None:
        cos, sin = angles[0][:, None], angles[1][:, None]
        pairs, axis = ((-1, 2), -1) if params.interleaved else ((2, -1), -2)
        first, second = x.unflatten(-1, pairs).unbind(axis)
        x = torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2)
    qkv[:, :heads] = x[:, :heads]
    blocks, offsets = places // block_size, places % block_size
    key, value = x[:, heads:], qkv[:, heads + kv_heads :]
    if cache.itemsize == 1:
        key, value = key / params.cache_scales[0], value.float() / params.cache_scales[1]
        fits = key.abs().maximum(value.abs()) <= torch.finfo(cache.dtype).max
        key = key.where(fits.all(dim=-1, keepdim=True), torch.nan)
        key, value = formats.narrow(key, cache.dtype), formats.narrow(value, cache.dtype)
    for half, rows in zip(formats.as_bytes(cache), (key, value), strict=True):
        half[blocks, :, offsets] = formats.as_bytes(rows.to(cache.dtype))


def _normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight
