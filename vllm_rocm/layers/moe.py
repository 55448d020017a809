"""A mixture of gated experts. A rank holds a slice of each, or some of them whole."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.kernels.arguments import Routing
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Input, Linear
from vllm_rocm.layers.mlp import GATED_NAMES, GatedMLP, gated_projections
from vllm_rocm.ops.experts import Experts
from vllm_rocm.ops.route import Route
from vllm_rocm.weights.projection import Projection


def linear_router(ctx: LayerContext, name: str, count: int) -> Linear:
    return Linear(ctx, Projection(name, count, ctx.shape.hidden_size), always_plain=True)


class MixtureOfExperts:
    first_gemm = None  # the router wants its input whole

    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        count: int,
        inner: int,
        activation: str,
        router: Callable[[Tensor], Tensor],
        routing: Routing,
        *,
        names: tuple[str, str, str] = GATED_NAMES,
        shared: GatedMLP | None = None,
    ) -> None:
        """The experts are `name`.0 and so on. `shared` serves every token."""
        checks.one_of("hidden_act in config.json", activation, Experts.ACTIVATIONS)
        checks.integer("The config's number of experts for a token", routing.top_k, 1, count)
        whole, dtype, top_k = ctx.whole_experts, ctx.shape.dtype, routing.top_k
        held = ctx.shard("experts", count) if whole else slice(0, count)
        self._routing = replace(routing, held=(held.start, held.stop))
        self._router, self._shared, self._group = router, shared, ctx.group
        experts = [
            gated_projections(ctx, f"{name}.{index}", inner, names, whole=whole)
            for index in range(count)
        ]
        parts = [part for expert in experts for part in expert]
        ctx.weights.foreign |= {f"{part.name}.weight" for part in parts if whole}
        encoding = replace(ctx.shared_encoding(parts), padded=ctx.pads_experts)
        self.gate_up = ctx.stack([expert[:2] for expert in experts[held]], encoding)
        self.down = ctx.stack([expert[2:] for expert in experts[held]], encoding)
        self._input_form = encoding.input_form
        held_count, hidden, width = self.down.value.shape
        sizes = (dtype, count, top_k, held_count)
        self._route = ctx.kernel(Route(*sizes, routing.bias is not None, routing.least_total))
        encodings = (self.gate_up.encoding, self.down.encoding)
        self._experts = ctx.kernel(Experts(*sizes, hidden, width, *encodings))

    def __call__(self, x: Input) -> Tensor:
        assert isinstance(x, Tensor)
        routes = self._route(self._router(x), self._routing)
        out = self._experts(x, routes, self.gate_up.value, self.down.value, self._input_form)
        if self._shared is not None:
            out += self._shared.of_this_rank(x)
        return self._group.all_reduce(out)
