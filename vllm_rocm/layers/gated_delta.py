"""The gated delta rule with its projections: a layer that keeps a state in place of KV."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from vllm_rocm.kernels.arguments import Angles
from vllm_rocm.kernels.states import DeltaParams, DeltaShape
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Input, Linear, fused_linear
from vllm_rocm.layers.step_input import StepInput, only
from vllm_rocm.ops.delta_chunks import DeltaChunks
from vllm_rocm.ops.delta_keep import DeltaKeep
from vllm_rocm.ops.delta_step import DeltaStep
from vllm_rocm.weights.projection import ROW_UNIT, Projection


class GatedDelta:
    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        *,
        key_heads: int,
        value_heads: int,
        key_size: int,
        value_size: int,
        taps: int,
        eps: float,
    ) -> None:
        """The heads are those of all ranks."""
        hidden, dtype, ranks = ctx.shape.hidden_size, ctx.shape.dtype, ctx.group.size
        keys = key_heads * key_size, ctx.shard("recurrent key heads", key_heads, key_size)
        values = value_heads * value_size, ctx.shard("value heads", value_heads, value_size)
        heads = value_heads, ctx.shard("value heads", value_heads)
        rows = {"q": keys, "k": keys, "v": values, "z": values, "b": heads, "a": heads}

        def parts(kind: str, letters: str, inputs: int) -> list[Projection]:
            return [
                Projection(f"{name}.{kind}_{c}", rows[c][0], inputs, rows[c][1]) for c in letters
            ]

        large, small = parts("in_proj", "qkvz", hidden), parts("in_proj", "ba", hidden)
        linear = partial(fused_linear, ctx, bias=False)
        # Quantizers leave the small ones wide. Their results then stay apart, which saves a copy.
        fuses = all(ctx.fuses(large[0], part) for part in small)
        if fuses:  # spare rows keep each token's results aligned
            spare = -2 * small[1].size[0] % ROW_UNIT
            small[1] = replace(small[1], rows=slice(heads[1].start, heads[1].stop + spare))
        self._large = linear(*large, *(small if fuses else ()), after_rms_norm=fuses)
        self._small = None if fuses else linear(*small, after_rms_norm=False)
        self.first_gemm = self._large if fuses else None  # that the norm before it may serve
        out = Projection(f"{name}.out_proj", hidden, values[0], columns=values[1])
        self._out, self._group = Linear(ctx, out), ctx.group

        sizes = key_heads // ranks, value_heads // ranks, key_size, value_size
        shape = DeltaShape(*sizes, taps, ctx.num_drafts)
        self._params = DeltaParams(
            shape,
            first_row := ctx.state(shape.need),
            ctx.filters(parts("conv1d", "qkv", taps)),
            ctx.by_head(f"{name}.A_log", value_heads),
            ctx.by_head(f"{name}.dt_bias", value_heads),
            ctx.replicated(f"{name}.norm.weight", value_size, dtype="float32"),
            eps,
        )
        self._sizes = shape.sizes
        self._step = ctx.kernel(DeltaStep(dtype, shape))
        self._chunks = ctx.kernel(DeltaChunks(dtype, shape))
        if shape.drafts:  # for this layer and all before it
            keep, layers = ctx.kernel(DeltaKeep(dtype, shape)), first_row // shape.need.rows + 1
            ctx.declared.keep_drafts = lambda *step: keep(*step, shape, layers)

    def __call__(
        self, x: Input, angles: Angles | None, step: StepInput, wanted: Tensor | None = None
    ) -> Tensor:
        """With `wanted`, the result is of those tokens alone."""
        batch, projected = step.states, self._large(x)
        assert batch is not None
        if self._small is None:
            projected, ba = projected.tensor_split([sum(self._sizes)], dim=1)
        else:
            ba = self._small(x)
        out = projected.new_empty(len(projected), self._sizes[3])
        if len(batch.offsets):
            self._step(projected, ba, batch, self._params, out)
        if batch.prompt_tokens:
            self._chunks(projected, ba, batch, self._params, out)
        return self._group.all_reduce(self._out(only(wanted, out)))
