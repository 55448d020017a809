"""Self-attention with its projections."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.kernels.arguments import Angles, HeadNorm
from vllm_rocm.layers.block_sparse import BlockIndex, BlockSparseAttention
from vllm_rocm.layers.cache_scales import Norm, bounds, fitted
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Input, Linear, fused_linear
from vllm_rocm.layers.paged_attention import PagedAttention
from vllm_rocm.layers.step_input import StepInput, only
from vllm_rocm.ops.joint_norm import JointNorm
from vllm_rocm.ops.sigmoid_gate import SigmoidGate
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
        head_norm_eps: float | None = None,
        head_norm_offset: float = 0.0,
        joint_norm_eps: float | None = None,
        value_norm: bool = False,
        gated: bool = False,
        kv_of: "SelfAttention | None" = None,
        index: BlockIndex | None = None,
        after_rms_norm: bool = False,
        **options: Any,
    ) -> None:
        """If `gated`, `q_gate` scales what heads return. Other `options` are `PagedAttention`'s.

        A joint norm spans all the heads of a query or a key. With an `index`, it is block-sparse.
        """
        hidden = ctx.shape.hidden_size
        kv_heads, size = kv_heads or heads, head_size or hidden // heads
        share = ctx.shard("attention heads", heads, size)
        kv_share = ctx.shard("KV heads", kv_heads, size, replicate=True)
        by_query = ("q_gate", "q_proj") if gated else ("q_proj",)  # keys and values must be last
        parts = [Projection(f"{name}.{part}", heads * size, hidden, share) for part in by_query]
        parts[-1:-1] = index.projections(ctx, name, kv_heads) if index else []
        for part in "" if kv_of else "kv":
            parts.append(Projection(f"{name}.{part}_proj", kv_heads * size, hidden, kv_share))
        out = Projection(f"{name}.{out_name}", hidden, heads * size, columns=share)
        self.qkv = self.first_gemm = fused_linear(
            ctx, *parts, bias=qkv_bias, after_rms_norm=after_rms_norm
        )
        self.out, self._group = Linear(ctx, out, bias=out_bias), ctx.group
        self._width = share.stop - share.start
        self._gate = ctx.kernel(SigmoidGate(ctx.shape.dtype, self._width)) if gated else None

        self._head_norm = None
        if head_norm_eps is not None:
            query = ctx.replicated(f"{name}.q_norm.weight", size)
            key = query if kv_of else ctx.replicated(f"{name}.k_norm.weight", size)
            self._head_norm = HeadNorm(query, key, head_norm_eps, head_norm_offset, value_norm)
        options |= {"heads": heads, "kv_heads": kv_heads, "head_size": size}
        paged: Any = partial(BlockSparseAttention, index=index) if index else PagedAttention
        self.paged: PagedAttention = paged(
            ctx, name, norm=self._head_norm, kv_of=kv_of.paged if kv_of else None, **options
        )
        self._joint_norm = None
        if joint_norm_eps is not None:
            query = ctx.replicated(f"{name}.q_norm.weight", heads * size)
            key = ctx.replicated(f"{name}.k_norm.weight", kv_heads * size)
            self._head_norm = HeadNorm(query, key, joint_norm_eps)  # it bounds the keys likewise
            own = HeadNorm(query[share], key[kv_share], joint_norm_eps)
            sizes = self._width, len(own.key_weight), ctx.group.size
            self._joint_norm = ctx.kernel(JointNorm(ctx.shape.dtype, *sizes)), own
        self._stored_scales = self.paged.params.cache_scales
        self.input_norm: Norm | None = None  # the one whose output it reads. Its owner knows.
        if self.paged.need.is_scaled and kv_of is None:
            ctx.weights.after_loading.append(self._fit_cache_scales)

    def _fit_cache_scales(self) -> None:
        need, stored = self.paged.need, self._stored_scales
        here = bounds(self.qkv, need.kv_heads * need.head_size, self.input_norm, self._head_norm)
        of_all = map(max, zip(*self._group.exchange(here), strict=True))
        dtype = getattr(torch, need.dtype)
        key, value = (fitted(*each, dtype) for each in zip(stored, of_all, strict=True))
        if self.input_norm is None:  # the bounds are then a guess, and must not cost any room
            key, value = max(key, stored[0]), max(value, stored[1])
        self.paged.set_cache_scales((key, value))

    def __call__(
        self, x: Input, angles: Angles | None, step: StepInput, wanted: Tensor | None = None
    ) -> Tensor:
        """With `wanted`, the result is of those tokens alone."""
        qkv = self.qkv(x)
        if self._joint_norm is not None:
            normalize, norm = self._joint_norm
            normalize(qkv, norm, self._group.size, self._group.all_reduce)
        if self._gate is None:
            heads = self.paged(qkv, angles, step, wanted)
        else:
            logits, qkv = only(wanted, qkv[:, : self._width]), qkv[:, self._width :]
            heads = self._gate(self.paged(qkv, angles, step, wanted), logits, None)
        return self._group.all_reduce(self.out(heads))
