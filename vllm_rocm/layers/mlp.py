"""Feed-forward blocks."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from vllm_rocm import checks
from vllm_rocm.kernels.arguments import GELU, SILU, Gate
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Input, Linear, Unnormalized, fused_linear
from vllm_rocm.ops.common.site import TRITON, RowRange, covers
from vllm_rocm.ops.gated import GatedActivation
from vllm_rocm.ops.gated_linear import GatedLinear
from vllm_rocm.weights.projection import Projection

GATED_NAMES = ("gate_proj", "up_proj", "down_proj")
GATES = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU}
_TANH_GELU = partial(functional.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_fast": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
}


def gate_named(activation: str | Gate) -> Gate:
    if isinstance(activation, Gate):
        return activation
    checks.one_of("hidden_act or hidden_activation in config.json", activation, GATES)
    return GATES[activation]


def gated_projections(
    ctx: LayerContext,
    name: str,
    inner: int,
    names: tuple[str, str, str] = GATED_NAMES,
    *,
    whole: bool = False,
    hidden: int = 0,  # if not the model's
) -> tuple[Projection, Projection, Projection]:
    """The channels take the order in which the last projection groups its inputs."""
    hidden = hidden or ctx.shape.hidden_size
    gate, up, down = (f"{name}.{part}" for part in names)
    share, order = None if whole else _share_of_channels(ctx, down, inner), ctx.order_of(down)
    return (
        Projection(gate, inner, hidden, share, row_order=order),
        Projection(up, inner, hidden, share, row_order=order),
        Projection(down, hidden, inner, columns=share, sorts=True),
    )


def _share_of_channels(ctx: LayerContext, down: str, inner: int) -> slice:
    encoding, ranks = ctx.encoding_of(down), ctx.group.size
    if encoding and encoding.pads_shares and ranks > 1:
        inner += -inner % (ranks * encoding.column_unit)
    return ctx.shard("feed-forward channels", inner)


class GatedMLP:
    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        inner: int,
        activation: str | Gate,
        bias: bool,
        *,
        after_rms_norm: bool = True,
        names: tuple[str, str, str] = GATED_NAMES,
    ) -> None:
        how, (gate, up, down) = gate_named(activation), gated_projections(ctx, name, inner, names)
        self.gate_up = self.first_gemm = fused_linear(
            ctx, gate, up, bias=bias, after_rms_norm=after_rms_norm
        )
        self.down = Linear(ctx, down, bias=bias)
        gating = GatedActivation(ctx.shape.dtype, gate.size[0], self.down.input_form, how)
        self._activate, self._folds, self._group = ctx.kernel(gating), how == SILU, ctx.group
        ctx.declared.note_mlp(gating.size)
        self._gated_rows: list[RowRange] = []  # for which the first GEMM applies the gate
        if gemm := self.gate_up.bare_gemm:
            self._gated_gemm = ctx.kernel(gated := GatedLinear(ctx.shape.dtype, gemm, how))
            self._gated_rows = ctx.kernels.choices.rows_served(gated, TRITON)

    def of_this_rank(self, x: Input) -> Tensor:
        if self._folds and isinstance(x, Unnormalized):
            return self.down(self.gate_up(x, with_silu_gate=True))
        if isinstance(x, Tensor) and any(covers(rows, len(x)) for rows in self._gated_rows):
            return self.down(self._gated_gemm(x, self.gate_up.weight.value))
        return self.down(self._activate(self.gate_up(x), self.down.input_form))

    def __call__(self, x: Input) -> Tensor:
        return self._group.all_reduce(self.of_this_rank(x))


class PlainMLP:
    def __init__(
        self, ctx: LayerContext, up: str, down: str, inner: int, activation: str, bias: bool = True
    ) -> None:
        checks.one_of("The config's activation function", activation, _ACTIVATIONS)
        self._activation, self._group = _ACTIVATIONS[activation], ctx.group
        hidden, share = ctx.shape.hidden_size, ctx.shard("feed-forward channels", inner)
        ctx.declared.note_mlp(share.stop - share.start)
        self.up = Linear(ctx, Projection(up, inner, hidden, rows=share), bias=bias)
        self.down = Linear(ctx, Projection(down, hidden, inner, columns=share), bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(self.down(self._activation(self.up(x))))
