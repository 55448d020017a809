"""The gated feed-forward block."""

from torch import Tensor

from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import ColumnLinear, RowLinear


class GatedMLP:
    def __init__(self, ctx: LayerContext, name: str, hidden: int, inner: int, bias: bool) -> None:
        self._silu_and_mul = ctx.kernels.silu_and_mul
        share = ctx.shard("feed-forward channels", inner)
        ctx.use.mlp_size = share.stop - share.start
        parts = {f"{name}.gate_proj": (inner, share), f"{name}.up_proj": (inner, share)}
        self.gate_up = ColumnLinear(ctx, hidden, parts, bias)
        self.down = RowLinear(ctx, f"{name}.down_proj", inner, share, hidden, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._silu_and_mul(self.gate_up(x)))
