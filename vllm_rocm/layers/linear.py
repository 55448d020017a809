"""A linear layer, or a rank's share of its outputs or of its inputs."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.fp8 import BLOCK, Matrix, Scaled
from vllm_rocm.kernels.interface import FoldedNorm
from vllm_rocm.layers.context import LayerContext, Weight
from vllm_rocm.layers.matrices import Projection, all_fp8, for_computing, row_ranges, stack_of


class Unnormalized(NamedTuple):
    """A token whose norm is left to the GEMM."""

    x: Tensor
    norm: FoldedNorm


Input = Matrix | Unnormalized


class Linear:
    """Several projections of one input as one GEMM. With a share of the inputs, sum over ranks."""

    def __init__(
        self,
        ctx: LayerContext,
        *parts: Projection,
        bias: bool = False,
        may_be_fp8: bool = True,
        after_norm: bool = False,
    ) -> None:
        use, self._kernels = ctx.use, ctx.kernels
        fp8 = may_be_fp8 and all_fp8(ctx, parts)
        self.weight = stack_of(ctx, [parts], fp8=fp8, padded=fp8 and use.pads_fp8)[0]
        n, k = self.weight.shape
        # How whoever makes the input should quantize it.
        self.input_fp8 = use.shape.activations_fp8 if fp8 else None
        if isinstance(self.weight, Scaled) and not use.widens_on_load:
            use.fp8_weights[n, k] = min(self.weight.block_rows, use.fp8_weights.get((n, k), BLOCK))
        else:
            use.weights.add((n, k))
        if foldable := after_norm or fp8:  # else there is no launch to save
            use.foldable.add((n, k))
        self.folds = foldable and (n, k) in ctx.folded  # for one token
        self.bias = None
        if bias:
            loaded = ctx.empty(n)
            for part, rows in zip(parts, row_ranges(parts), strict=True):
                ctx.weights[f"{part.name}.bias"] = Weight(
                    loaded[rows], (part.outputs,), part.index[:1]
                )
            self.bias = None if parts[0].index[1].start else loaded  # a sum must hold it once
        ctx.after_loading.append(partial(self._finish, ctx))

    def _finish(self, ctx: LayerContext) -> None:
        self.weight = for_computing(ctx, self.weight)
        if ctx.pack is not None and isinstance(self.weight, Tensor):
            self.weight = ctx.pack(self.weight)

    def __call__(self, x: Input) -> Tensor:
        if isinstance(x, Unnormalized):
            return self._kernels.folded_linear(x.x, self.weight, self.bias, x.norm, False)
        if not isinstance(self.weight, Scaled):
            assert isinstance(x, Tensor)
            return self._kernels.linear(x, self.weight, self.bias)
        if self.folds and isinstance(x, Tensor) and len(x) == 1:
            return self._kernels.folded_linear(x, self.weight, self.bias, None, False)
        if self.input_fp8 is not None and isinstance(x, Tensor):
            x = self._kernels.quantize(x, self.input_fp8)
        return self._kernels.fp8_linear(x, self.weight, self.bias)

    def gated(self, x: Input, fp8: Fp8Config | None) -> Matrix:
        """SiLU of the first half of its outputs, times the second."""
        if isinstance(x, Unnormalized):
            return self._kernels.folded_linear(x.x, self.weight, self.bias, x.norm, True)
        return self._kernels.silu_and_mul(self(x), fp8)
