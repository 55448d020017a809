"""A mixture of gated experts. A rank holds a slice of each, or some of them whole."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.kernels.fp8 import Scaled
from vllm_rocm.kernels.interface import ExpertsUse, Routing
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Input, Linear
from vllm_rocm.layers.matrices import Projection, all_fp8, for_computing, stack_of
from vllm_rocm.layers.mlp import GATED_NAMES, GatedMLP, gated_projections


def linear_router(ctx: LayerContext, name: str, count: int) -> Linear:
    return Linear(ctx, Projection(name, count, ctx.use.shape.hidden_size), may_be_fp8=False)


class MixtureOfExperts:
    reader = None  # the router wants its input whole

    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        count: int,
        inner: int,
        router: Callable[[Tensor], Tensor],
        routing: Routing,
        *,
        names: tuple[str, str, str] = GATED_NAMES,
        shared: GatedMLP | None = None,
    ) -> None:
        """The experts are `name`.0 and so on. `shared` serves every token."""
        checks.integer("The config's number of experts for a token", routing.top_k, 1, count)
        use, self._group, self._route = ctx.use, ctx.group, ctx.kernels.route
        whole = use.whole_experts
        held = ctx.shard("experts", count) if whole else slice(0, count)
        routing = replace(routing, held=(held.start, held.stop))
        self._router, self._routing, self._shared = router, routing, shared
        experts = [
            gated_projections(ctx, f"{name}.{index}", inner, names, whole=whole)
            for index in range(count)
        ]
        parts, experts = [part for expert in experts for part in expert], experts[held]
        fp8 = all_fp8(ctx, parts)
        ctx.foreign |= {f"{part.name}.weight" for part in parts if whole}
        stack = partial(stack_of, ctx, fp8=fp8, padded=use.pads_experts)
        self.gate_up, self.down = stack([e[:2] for e in experts]), stack([e[2:] for e in experts])
        operation = "fp8_experts" if fp8 and not use.widens_on_load else "experts"
        self._experts = getattr(ctx.kernels, operation)
        self._fp8 = use.shape.activations_fp8 if fp8 else None
        use.experts[operation] = ExpertsUse(
            count,
            routing.top_k,
            inner=self.down.shape[2],
            block_rows=self.gate_up.block_rows if isinstance(self.gate_up, Scaled) else 1,
            biased=routing.bias is not None,
            least_total=routing.least_total,
            shares=ctx.group.size if whole else 1,
        )
        ctx.after_loading.append(partial(self._finish, ctx))

    def _finish(self, ctx: LayerContext) -> None:
        self.gate_up, self.down = for_computing(ctx, self.gate_up), for_computing(ctx, self.down)

    def __call__(self, x: Input) -> Tensor:
        assert isinstance(x, Tensor)
        routes = self._route(self._router(x), self._routing)
        out = self._experts(x, routes, self.gate_up, self.down, self._fp8)
        if self._shared is not None:
            out += self._shared.of_this_rank(x)
        return self._group.all_reduce(out)
