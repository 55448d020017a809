"""The operations that treat each token by itself."""

import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm.kernels.interface import HeadNorm


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On a GPU this is the vendor's library."""
    return functional.linear(x, weight, bias)


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor:
    """With a residual, x is first added to it in place, and the sum is what is normalized."""
    if residual is not None:
        x = residual.add_(x)
    return _normalize(x.float(), weight, eps).to(x.dtype)


def silu_and_mul(x: Tensor) -> Tensor:
    """x is [tokens, gate and up]."""
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


def rope_and_cache(
    qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, places: Tensor, norm: HeadNorm | None
) -> None:
    """Rotate the queries in place, and write the rotated keys and the values to the cache.

    qkv is [tokens, query, key and value heads, size], cos and sin are float32 [tokens, size / 2],
    and a place is an int64: block * block size + offset.
    """
    kv_heads, block_size = cache.shape[2:4]
    heads = qkv.shape[1] - 2 * kv_heads
    x = qkv[:, : heads + kv_heads].float()
    if norm is not None:
        query = _normalize(x[:, :heads], norm.query_weight, norm.eps)
        x = torch.cat([query, _normalize(x[:, heads:], norm.key_weight, norm.eps)], dim=1)
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    x = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(qkv.dtype)
    blocks, offsets = places // block_size, places % block_size
    qkv[:, :heads] = x[:, :heads]
    cache[0][blocks, :, offsets] = x[:, heads:]
    cache[1][blocks, :, offsets] = qkv[:, heads + kv_heads :]


def _normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight
