"""Self-attention over the paged cache, with its projections."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vllm_rocm.kernels.interface import Angles, AttentionParams, HeadNorm, RopeParams, Rotation
from vllm_rocm.layers.cache_scales import Norm, bounds, fitted
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Input, Linear
from vllm_rocm.layers.matrices import Projection
from vllm_rocm.layers.step_input import StepInput, only


class SelfAttention:
    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        heads: int,
        kv_heads: int,
        *,
        out_name: str = "o_proj",
        qkv_bias: bool = False,
        out_bias: bool = False,
        scale: float | None = None,
        rotation: Rotation = "halves",
        alibi: bool = False,
        head_norm_eps: float | None = None,
        window: int | None = None,
    ) -> None:
        use, size, hidden = ctx.use, ctx.use.shape.head_size, ctx.use.shape.hidden_size
        share = ctx.shard("attention heads", heads, size)
        kv_share = ctx.shard("KV heads", kv_heads, size, replicate=True)
        query = Projection(f"{name}.q_proj", heads * size, hidden, rows=share)
        kv = (Projection(f"{name}.{part}_proj", kv_heads * size, hidden, kv_share) for part in "kv")
        out = Projection(f"{name}.{out_name}", hidden, heads * size, columns=share)
        self.qkv = Linear(ctx, query, *kv, bias=qkv_bias, after_norm=use.rms_norm)
        self.out = Linear(ctx, out, bias=out_bias)
        self._kernels, self._group = ctx.kernels, ctx.group
        self._heads, self._size = heads // ctx.group.size, size

        norm = slopes = None
        if head_norm_eps is not None:
            query_weight, key_weight = (
                ctx.replicated(f"{name}.{p}_norm.weight", size) for p in "qk"
            )
            norm = HeadNorm(query_weight, key_weight, head_norm_eps)
        if alibi:
            own = _alibi_slopes(heads)[ctx.shard("attention heads", heads)]
            slopes = torch.tensor(own, dtype=torch.float32, device=ctx.device)
        cache_scales = ctx.cache_scales(name)
        self._rope = RopeParams(norm, rotation == "interleaved", cache_scales)
        self._params = AttentionParams(scale or size**-0.5, window or 0, slopes, cache_scales)
        use.windows.add(self._params.window)
        use.rotation, use.alibi, use.head_norm = rotation, alibi, norm is not None
        self.input_norm: Norm | None = None  # the one whose output it reads. Its owner knows.
        if use.shape.cache_format:  # this runs before the projections change their form
            ctx.after_loading.append(partial(self._fit_cache_scales, ctx))

    def _fit_cache_scales(self, ctx: LayerContext) -> None:
        shape, stored = ctx.use.shape, self._rope.cache_scales
        own = bounds(self.qkv, shape.num_kv_heads * self._size, self.input_norm, self._rope.norm)
        of_all = map(max, zip(*ctx.group.exchange(own), strict=True))
        dtype = getattr(torch, shape.cache_dtype)
        key, value = (fitted(*each, dtype) for each in zip(stored, of_all, strict=True))
        if self.input_norm is None:  # the bounds are then a guess, and must not cost any room
            key, value = max(key, stored[0]), max(value, stored[1])
        self._rope = replace(self._rope, cache_scales=(key, value))
        self._params = replace(self._params, cache_scales=(key, value))

    def __call__(
        self,
        x: Input,
        angles: Angles | None,
        step: StepInput,
        cache: Tensor,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """With `wanted`, the result is of those tokens alone."""
        tokens, kernels, batch = len(step.places), self._kernels, step.batch
        qkv = self.qkv(x).view(tokens, -1, self._size)
        kernels.rope_and_cache(qkv, angles, cache, step.places, self._rope)
        query = qkv[:, : self._heads]
        out = query.new_empty(query.shape)
        if batch.shared is not None:
            kernels.shared_prefix(query, cache, batch, self._params)
        if batch.num_decodes:
            kernels.decode_attention(query, cache, batch, self._params, out)
        if batch.num_decodes < tokens:
            kernels.prefill_attention(query, cache, batch, self._params, out)
        return self._group.all_reduce(self.out(only(wanted, out.view(tokens, -1))))


def _alibi_slopes(heads: int) -> list[float]:
    """Heads beyond a power of two take every other slope of the next power's."""
    base = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * base + 1, 2), *range(1, 2 * (heads - base), 2)]
    return [2 ** (-4 * step / base) for step in steps]
