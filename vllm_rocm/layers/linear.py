"""Linear layers, split over ranks by their outputs or by their inputs."""

from torch import Tensor

from vllm_rocm.layers.context import LayerContext, Weight


class ColumnLinear:
    """Several projections of one input as one GEMM. A rank computes a share of each."""

    def __init__(
        self, ctx: LayerContext, inputs: int, parts: dict[str, tuple[int, slice]], bias: bool
    ) -> None:
        """`parts` gives, by name, a projection's outputs and this rank's share of them."""
        self._linear = ctx.kernels.linear
        ctx.linears.append(self)
        sizes = [share.stop - share.start for _, share in parts.values()]
        self.weight = ctx.matrix(sum(sizes), inputs)
        self.bias = ctx.empty(sum(sizes)) if bias else None
        for index, (name, (outputs, share)) in enumerate(parts.items()):
            rows = slice(sum(sizes[:index]), sum(sizes[: index + 1]))
            ctx.weights[f"{name}.weight"] = Weight(self.weight[rows], (outputs, inputs), (share,))
            if self.bias is not None:
                ctx.weights[f"{name}.bias"] = Weight(self.bias[rows], (outputs,), (share,))

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x, self.weight, self.bias)


class RowLinear:
    """Takes this rank's share of the inputs, and sums the ranks' results."""

    def __init__(
        self, ctx: LayerContext, name: str, inputs: int, share: slice, outputs: int, bias: bool
    ) -> None:
        self._linear, self._group = ctx.kernels.linear, ctx.group
        ctx.linears.append(self)
        self.weight = ctx.matrix(outputs, share.stop - share.start)
        ctx.weights[f"{name}.weight"] = Weight(self.weight, (outputs, inputs), (slice(None), share))
        loaded = ctx.replicated(f"{name}.bias", outputs) if bias else None
        self.bias = loaded if ctx.group.rank == 0 else None  # the sum must hold it once

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(self._linear(x, self.weight, self.bias))
