"""Self-attention over the paged cache, with its projections."""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.kernels.arguments import Angles, AttentionParams, HeadNorm, RopeParams, Rotation
from vllm_rocm.layers.cache_scales import Norm, bounds, fitted
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Input, Linear
from vllm_rocm.layers.step_input import StepInput, only
from vllm_rocm.ops.decode_attention import DecodeAttention
from vllm_rocm.ops.prefill_attention import PrefillAttention
from vllm_rocm.ops.rope_and_cache import RopeAndCache
from vllm_rocm.ops.shared_prefix import SharedPrefix
from vllm_rocm.weights.projection import Projection


class SelfAttention:
    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        *,
        heads: int,
        kv_heads: int | None = None,
        head_size: int | None = None,
        out_name: str = "o_proj",
        qkv_bias: bool = False,
        out_bias: bool = False,
        scale: float | None = None,
        rotation: Rotation = "halves",
        alibi: bool = False,
        head_norm_eps: float | None = None,
        window: int | None = None,
        after_rms_norm: bool = False,
    ) -> None:
        hidden, dtype = ctx.shape.hidden_size, ctx.shape.dtype
        kv_heads, size = kv_heads or heads, head_size or hidden // heads
        share = ctx.shard("attention heads", heads, size)
        kv_share = ctx.shard("KV heads", kv_heads, size, replicate=True)
        query = Projection(f"{name}.q_proj", heads * size, hidden, rows=share)
        kv = [Projection(f"{name}.{part}_proj", kv_heads * size, hidden, kv_share) for part in "kv"]
        out = Projection(f"{name}.{out_name}", hidden, heads * size, columns=share)
        self.qkv = Linear(ctx, query, *kv, bias=qkv_bias, after_rms_norm=after_rms_norm)
        self.out = Linear(ctx, out, bias=out_bias)
        self._group, self._heads, self._rotates = ctx.group, query.size[0] // size, bool(rotation)

        norm = slopes = None
        if head_norm_eps is not None:
            query_weight, key_weight = (
                ctx.replicated(f"{name}.{p}_norm.weight", size) for p in "qk"
            )
            norm = HeadNorm(query_weight, key_weight, head_norm_eps)
        if alibi:
            held = _alibi_slopes(heads)[ctx.shard("attention heads", heads)]
            slopes = torch.tensor(held, dtype=torch.float32, device=ctx.device)
        scales = self._stored_scales = ctx.stored_cache_scales(name)
        self._rope = RopeParams(norm, rotation == "interleaved", scales)
        self._params = AttentionParams(scale or size**-0.5, window or 0, slopes, scales)

        need = CacheNeed(
            kv[0].size[0] // size, size, ctx.shape.cache_dtype, ctx.block_size, kv_heads
        )
        self._need, self._cache_index = need, ctx.cache(need)
        self._rope_and_cache = ctx.kernel(
            RopeAndCache(dtype, self._heads, need, rotation, bool(norm))
        )
        sizes = (dtype, self._heads, need, self._params.window, alibi)
        self._prefill = ctx.kernel(PrefillAttention(*sizes))
        self._decode = ctx.kernel(decode := DecodeAttention(*sizes))
        self._shared_prefix = ctx.kernel(SharedPrefix.before(decode))
        self.input_norm: Norm | None = None  # the one whose output it reads. Its owner knows.
        if need.is_scaled:
            ctx.weights.after_loading.append(self._fit_cache_scales)

    def _fit_cache_scales(self) -> None:
        need, stored = self._need, self._stored_scales
        here = bounds(self.qkv, need.kv_heads * need.head_size, self.input_norm, self._rope.norm)
        of_all = map(max, zip(*self._group.exchange(here), strict=True))
        dtype = getattr(torch, need.dtype)
        key, value = (fitted(*each, dtype) for each in zip(stored, of_all, strict=True))
        if self.input_norm is None:  # the bounds are then a guess, and must not cost any room
            key, value = max(key, stored[0]), max(value, stored[1])
        self._rope = replace(self._rope, cache_scales=(key, value))
        self._params = replace(self._params, cache_scales=(key, value))

    def __call__(
        self, x: Input, angles: Angles | None, step: StepInput, wanted: Tensor | None = None
    ) -> Tensor:
        """With `wanted`, the result is of those tokens alone."""
        tokens, batch, cache = len(step.places), step.batch, step.caches[self._cache_index]
        qkv = self.qkv(x).view(tokens, -1, self._need.head_size)
        angles = angles if self._rotates else None
        assert not angles or 2 * angles[0].shape[1] == qkv.shape[2], "its heads need another Rotary"
        self._rope_and_cache(qkv, angles, cache, step.places, self._rope)
        query = qkv[:, : self._heads]
        out = query.new_empty(query.shape)
        if batch.shared is not None:
            self._shared_prefix(query, cache, batch, self._params)
        if batch.num_decodes:
            self._decode(query, cache, batch, self._params, out)
        if batch.num_decodes < tokens:
            self._prefill(query, cache, batch, self._params, out)
        return self._group.all_reduce(self.out(only(wanted, out.view(tokens, -1))))


def _alibi_slopes(heads: int) -> list[float]:
    """Heads beyond a power of two take every other slope of the next power's."""
    base = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * base + 1, 2), *range(1, 2 * (heads - base), 2)]
    return [2 ** (-4 * step / base) for step in steps]
