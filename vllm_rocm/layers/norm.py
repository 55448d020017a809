"""Normalization."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm.kernels.arguments import FoldedNorm, Sandwich
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Input, Linear, Unnormalized
from vllm_rocm.layers.moe import ExactRouter
from vllm_rocm.ops.rms_norm import RmsNorm
from vllm_rocm.ops.sandwich_norm import SandwichNorm


class RMSNorm:
    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        eps: float,
        next_gemm: Linear | ExactRouter | None = None,
        offset: float = 0.0,
        size: int = 0,  # if not the hidden size
    ) -> None:
        """The result takes the form that `next_gemm` wants, or is left to that GEMM."""
        self._eps, self._form = eps, next_gemm.input_form if next_gemm else None
        self._is_folded = next_gemm is not None and next_gemm.folds_norm
        size = size or ctx.shape.hidden_size
        self._kernel = ctx.kernel(RmsNorm(ctx.shape.dtype, size, self._form))
        self._weight = ctx.replicated(f"{name}.weight", size)
        self._offset = offset  # kernels add it, since 16 bits would round the sum

    @property
    def weight(self) -> Tensor:
        """What multiplies the normalized stream."""
        return self._weight.float() + self._offset

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With a residual, of the sum."""
        out = self._kernel(x, self._weight, self._eps, self._offset, residual, self._form)
        return cast(Tensor, out)

    def for_next_gemm(self, x: Tensor, residual: Tensor | None) -> tuple[Input, Tensor]:
        """Adds x to the residual stream, or starts it. Returns the GEMM's input, and the stream."""
        if self._is_folded and len(x) == 1:
            stream = x if residual is None else torch.empty_like(x)
            norm = FoldedNorm(self._weight, self._eps, residual, stream, self._offset)
            return Unnormalized(x, norm), stream
        return self(x, residual), x if residual is None else residual


class SandwichNorms:
    """Around a residual add: the norm of what a branch adds, and that of the next one's input."""

    def __init__(self, ctx: LayerContext, norms: Sandwich, next_gemm: Linear | None = None) -> None:
        self._norms, self._form = norms, next_gemm.input_form if next_gemm else None
        self._kernel = ctx.kernel(SandwichNorm(ctx.shape.dtype, ctx.shape.hidden_size, self._form))

    @property
    def weight(self) -> Tensor:
        """What multiplies the normalized stream."""
        return self._norms.stream_weight.float() + self._norms.offset

    def __call__(self, x: Tensor, stream: Tensor | None) -> Tensor:
        """Adds x to the stream in place. With none, x starts it. The result suits `next_gemm`."""
        return cast(Tensor, self._kernel(x, stream, self._norms, self._form))


class LayerNorm:
    def __init__(self, ctx: LayerContext, name: str, eps: float, affine: bool = True) -> None:
        self._size, self._eps = ctx.shape.hidden_size, eps
        self.weight = ctx.replicated(f"{name}.weight", self._size) if affine else None
        self.bias = ctx.replicated(f"{name}.bias", self._size) if affine else None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, (self._size,), self.weight, self.bias, self._eps)
