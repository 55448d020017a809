"""Attention over the paged cache: from a step's queries, keys and values to its result."""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.kernels.arguments import Angles, AttentionParams, HeadNorm, RopeParams, Rotation
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.step_input import StepInput
from vllm_rocm.ops.decode_attention import DecodeAttention
from vllm_rocm.ops.prefill_attention import PrefillAttention
from vllm_rocm.ops.rope_and_cache import RopeAndCache
from vllm_rocm.ops.shared_prefix import SharedPrefix


class PagedAttention:
    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        *,
        heads: int,
        kv_heads: int,
        head_size: int,
        scale: float | None = None,
        window: int | None = None,
        cap: float | None = None,
        sinks: bool = False,
        alibi: bool = False,
        two_way: bool = False,
        norm: HeadNorm | None = None,
        rotation: Rotation = "halves",
        rotated: int | None = None,
        scales_queries: bool = False,
        kv_of: "PagedAttention | None" = None,
    ) -> None:
        """The heads are those of all ranks. The last options must agree with its `Angles`.

        With `kv_of`, it has only queries, and reads the cache of that earlier layer.
        If `two_way`, tokens see as far ahead as the step says: within an image, or a prompt.
        """
        share = ctx.shard("attention heads", heads)
        kv_share = ctx.shard("KV heads", kv_heads, replicate=True)
        self._heads = share.stop - share.start
        self._rotates = bool(rotation)
        dtype = ctx.shape.dtype
        need = self.need = CacheNeed(
            kv_share.stop - kv_share.start,
            head_size,
            ctx.shape.cache_dtype,
            ctx.block_size,
            kv_heads,
        )
        window = window if window and window < ctx.max_len else 0  # a longer one hides nothing
        self.cache_index: int = kv_of.cache_index if kv_of else ctx.cache(need, window)
        self.readers, self._writes = [self], kv_of is None
        if kv_of is not None:
            assert ctx.declared.caches[self.cache_index][:2] == (need, window)
            kv_of.readers.append(self)

        slopes = None
        if alibi:
            slopes = torch.tensor(
                _alibi_slopes(heads)[share], dtype=torch.float32, device=ctx.device
            )
        scales, cap = ctx.stored_cache_scales(name), float(cap) if cap else None
        sink_scores = ctx.by_head(f"{name}.sinks", heads) if sinks else None
        self._rope = RopeParams(norm, rotation == "interleaved", scales)
        self._rotated = rotated or head_size
        self.params = AttentionParams(
            float(scale or head_size**-0.5), window, slopes, scales, sink_scores, cap, two_way
        )
        self._rope_and_cache = ctx.kernel(
            RopeAndCache(
                *(dtype, self._heads, need, rotation),
                head_norm=norm is not None,
                value_norm=norm is not None and norm.of_values,
                rotated=rotated,
                scales_queries=scales_queries,
                writes=self._writes,
            )
        )
        sizes = (dtype, self._heads, need, window, alibi, sinks, cap)
        self._prefill = ctx.kernel(PrefillAttention(*sizes, two_way))
        self._declare_decodes(ctx, DecodeAttention(*sizes))

    def _declare_decodes(self, ctx: LayerContext, decode: DecodeAttention) -> None:
        self._decode = ctx.kernel(decode)
        if not decode.window:  # which would hide the start of a context, the part that is shared
            self._shared_prefix = ctx.kernel(SharedPrefix.before(decode))

    def set_cache_scales(self, scales: tuple[float, float]) -> None:
        self._rope = replace(self._rope, cache_scales=scales)
        for reader in self.readers:
            reader.params = replace(reader.params, cache_scales=scales)

    def _cached(self, qkv: Tensor, angles: Angles | None, step: StepInput) -> Tensor:
        """Writes the keys and values. Returns the queries."""
        cache, _, places = step.layers[self.cache_index]
        qkv, angles = qkv.view(len(qkv), -1, self.need.head_size), angles if self._rotates else None
        assert not angles or 2 * angles.cos.shape[1] == self._rotated, "it needs another Rotary"
        self._rope_and_cache(qkv, angles, cache if self._writes else None, places, self._rope)
        return qkv[:, : self._heads]

    def __call__(
        self, qkv: Tensor, angles: Angles | None, step: StepInput, wanted: Tensor | None = None
    ) -> Tensor:
        """From [tokens, this rank's queries, keys and values], which it changes, to its heads.

        With `wanted`, all keys and values are cached, but only those tokens attend.
        """
        (cache, batch, _), params = step.layers[self.cache_index], self.params
        query = self._cached(qkv, angles, step)
        if wanted is not None:
            query, batch = query[wanted], batch.of_last_tokens(wanted)
        out = query.new_empty(query.shape)
        if batch.shared is not None:
            self._shared_prefix(query, cache, batch, params)
        if batch.num_decodes:
            self._decode(query, cache, batch, params, out)
        if batch.num_decodes < len(query) or batch.has_idle_rows:
            self._prefill(query, cache, batch, params, out)
        return out.flatten(1)


def _alibi_slopes(heads: int) -> list[float]:
    """Heads beyond a power of two take every other slope of the next power's."""
    base = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * base + 1, 2), *range(1, 2 * (heads - base), 2)]
    return [2 ** (-4 * step / base) for step in steps]
