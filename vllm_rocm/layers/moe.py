"""A mixture of gated experts. A rank holds a slice of each, or some of them whole."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.kernels.arguments import Gate, Routing
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.experts import StackedExperts
from vllm_rocm.layers.linear import Input, Linear, Unnormalized
from vllm_rocm.layers.mlp import GATED_NAMES, GatedMLP, gate_named, gated_projections
from vllm_rocm.ops.route import Route
from vllm_rocm.ops.router_logits import FoldedRouter, RouterLogits
from vllm_rocm.ops.sigmoid_gate import SigmoidGate
from vllm_rocm.weights.projection import ROW_UNIT, Projection


def linear_router(ctx: LayerContext, name: str, count: int, *, bias: bool = False) -> Linear:
    return Linear(ctx, Projection(name, count, ctx.shape.hidden_size), bias=bias, always_plain=True)


def gating_router(ctx: LayerContext, name: str, count: int, shared_gate: str) -> Linear:
    """The logit of the shared expert's gate follows the others, which saves it a GEMM."""
    hidden, padded = ctx.shape.hidden_size, slice(0, ROW_UNIT)
    parts = Projection(name, count, hidden), Projection(shared_gate, 1, hidden, padded)
    return Linear(ctx, *parts, always_plain=True)


class ExactRouter:
    """Its logits are float32."""

    input_form = None

    def __init__(self, ctx: LayerContext, name: str, count: int) -> None:
        sizes = ctx.shape.dtype, count, ctx.shape.hidden_size
        self._weight = ctx.replicated(f"{name}.weight", *sizes[1:])
        self._kernel = ctx.kernel(RouterLogits(*sizes))
        self._folded = ctx.optional_kernel(FoldedRouter(*sizes))
        self.folds_norm = self._folded is not None

    def __call__(self, x: Tensor) -> Tensor:
        return cast(Tensor, self._kernel(x, self._weight))

    def with_norm(self, x: Unnormalized) -> tuple[Tensor, Tensor]:
        """The logits, and the normalized token."""
        assert self._folded is not None
        return cast(tuple[Tensor, Tensor], self._folded(x.x, self._weight, x.norm))


class MixtureOfExperts:
    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        count: int,
        inner: int,
        activation: str | Gate,
        router: Callable[[Tensor], Tensor],
        routing: Routing,
        *,
        names: tuple[str, str, str] = GATED_NAMES,
        shared: GatedMLP | str | None = None,
        gates_shared: bool = False,
        bias: bool = False,
        hidden: int = 0,  # of the experts, if not the model's
    ) -> None:
        """The experts are `name`.0 and so on. `shared` serves every token.

        If that is a name, it has the others' width, and joins their stack where it can. It then
        costs no launch. With `gates_shared`, the router is a `gating_router`.
        """
        activation = gate_named(activation)
        checks.integer("The config's width of an expert", inner, 1)
        checks.integer("The config's number of experts for a token", routing.top_k, 1, count)
        whole, dtype, top_k = ctx.whole_experts, ctx.shape.dtype, routing.top_k
        held = ctx.shard("experts", count) if whole else slice(0, count)
        stacked = [f"{name}.{index}" for index in range(count)]
        if isinstance(shared, str):
            ours, theirs = (
                [ctx.encoding_of(f"{each}.{part}") for part in names]
                for each in (shared, stacked[0])
            )
            if whole or ours != theirs or ctx.adapters:
                shared = GatedMLP(
                    ctx, shared, inner, activation, bias, after_rms_norm=False, names=names
                )
            else:
                stacked, shared = [*stacked, shared], None
        extra = len(stacked) - count
        self._routing = routing = replace(routing, held=(held.start, held.stop), shared=bool(extra))
        self._router, self._shared, self._group = router, shared, ctx.group
        self.first_gemm = router if isinstance(router, ExactRouter) else None
        experts = [
            gated_projections(ctx, each, inner, names, whole=whole, hidden=hidden)
            for each in stacked
        ]
        parts = [part for expert in experts for part in expert]
        kinds = ("weight", "bias") if bias else ("weight",)
        ctx.weights.foreign |= {f"{part.name}.{kind}" for part in parts if whole for kind in kinds}
        own = slice(held.start, held.stop + extra)
        self.experts = StackedExperts(ctx, experts, own, top_k + extra, activation, bias=bias)
        sizes = (dtype, count, top_k, held.stop - held.start)
        terms = routing.bias is not None, routing.least_total, routing.scales is not None
        rest = routing.groups, routing.shared, routing.table is not None
        self._route = ctx.kernel(Route(*sizes, *terms, routing.shares, *rest))
        gate = SigmoidGate(dtype, ctx.shape.hidden_size, of_expert=True)
        self._gate, self._count = ctx.kernel(gate) if gates_shared else None, count

    def __call__(
        self, x: Input, for_router: Tensor | None = None, token_ids: Tensor | None = None
    ) -> Tensor:
        if self.first_gemm and isinstance(x, Unnormalized):
            logits, x = self.first_gemm.with_norm(x)
        else:
            assert isinstance(x, Tensor)
            logits = self._router(x if for_router is None else for_router)
        count, ids = self._count, None if self._routing.table is None else token_ids
        out = self.experts(x, self._route(logits[:, :count], self._routing, ids))
        if self._shared is not None:
            shared, logit = self._shared.of_this_rank(x), logits[:, count : count + 1]
            out = self._gate(shared, logit, out) if self._gate else out.add_(shared)
        return self._group.all_reduce(out)

    def beside(self, other: "MixtureOfExperts", ours: Tensor, theirs: Tensor, x: Tensor) -> Tensor:
        """Each of the two routes the tokens at its indices. This one's shared expert serves all."""
        out = x.new_empty(x.shape)
        for mixture, tokens in ((self, ours), (other, theirs)):
            if len(tokens):
                out.index_copy_(0, tokens, mixture.routed(x[tokens]))
        if self._shared is not None:
            out.add_(self._shared.of_this_rank(x))
        return self._group.all_reduce(out)

    def routed(self, x: Tensor) -> Tensor:
        return self.experts(x, self._route(self._router(x), self._routing))
