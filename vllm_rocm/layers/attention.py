"""Self-attention over the paged cache, with its projections."""

from torch import Tensor

from vllm_rocm.config import ModelShape
from vllm_rocm.kernels.interface import AttentionParams, HeadNorm
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import ColumnLinear, RowLinear
from vllm_rocm.layers.rotary import Angles
from vllm_rocm.layers.step_input import StepInput


class SelfAttention:
    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        shape: ModelShape,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        head_norm_eps: float | None = None,
        window: int | None = None,
    ) -> None:
        size, hidden = shape.head_size, shape.hidden_size
        query = (shape.num_heads * size, ctx.shard("attention heads", shape.num_heads, size))
        kv_share = ctx.shard("KV heads", shape.num_kv_heads, size, replicate=True)
        kv = (shape.num_kv_heads * size, kv_share)
        parts = {f"{name}.q_proj": query, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.qkv = ColumnLinear(ctx, hidden, parts, qkv_bias)
        self.out = RowLinear(ctx, f"{name}.o_proj", *query, hidden, out_bias)
        self._kernels, self._size = ctx.kernels, size
        self._heads = shape.num_heads // ctx.group.size
        self._params = AttentionParams(scale=size**-0.5, window=window or 0)
        ctx.use.windows.add(self._params.window)
        ctx.use.head_norm |= head_norm_eps is not None
        self._norm = None
        if head_norm_eps is not None:
            self._norm = HeadNorm(
                ctx.replicated(f"{name}.q_norm.weight", size),
                ctx.replicated(f"{name}.k_norm.weight", size),
                head_norm_eps,
            )

    def __call__(self, x: Tensor, angles: Angles, step: StepInput, cache: Tensor) -> Tensor:
        tokens, kernels, batch = x.shape[0], self._kernels, step.batch
        qkv = self.qkv(x).view(tokens, -1, self._size)
        kernels.rope_and_cache(qkv, *angles, cache, step.places, self._norm)
        query = qkv[:, : self._heads]
        out = query.new_empty(query.shape)
        if batch.num_decodes:
            kernels.decode_attention(query, cache, batch, self._params, out)
        if batch.num_decodes < tokens:
            kernels.prefill_attention(query, cache, batch, self._params, out)
        return self.out(out.view(tokens, -1))
