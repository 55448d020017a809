"""Normalization."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm.kernels.interface import FoldedNorm
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Input, Linear, Unnormalized


class RMSNorm:
    def __init__(self, ctx: LayerContext, name: str, eps: float) -> None:
        self._rms_norm, self._eps, ctx.use.rms_norm = ctx.kernels.rms_norm, eps, True
        self.weight = ctx.replicated(f"{name}.weight", ctx.use.shape.hidden_size)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With a residual, of the sum."""
        return cast(Tensor, self._rms_norm(x, self.weight, self._eps, residual, None))

    def feeding(
        self, reader: Linear | None, x: Tensor, residual: Tensor | None
    ) -> tuple[Input, Tensor]:
        """Adds x to the residual stream, or starts it. Returns the reader's input, and the stream.

        With no reader, that is the plain norm.
        """
        if reader and reader.folds and len(x) == 1:
            stream = x if residual is None else torch.empty_like(x)
            return Unnormalized(x, FoldedNorm(self.weight, self._eps, residual, stream)), stream
        fp8 = reader.input_fp8 if reader else None
        normalized = self._rms_norm(x, self.weight, self._eps, residual, fp8)
        return normalized, x if residual is None else residual


class LayerNorm:
    def __init__(self, ctx: LayerContext, name: str, eps: float, affine: bool = True) -> None:
        self._size, self._eps = ctx.use.shape.hidden_size, eps
        self.weight = ctx.replicated(f"{name}.weight", self._size) if affine else None
        self.bias = ctx.replicated(f"{name}.bias", self._size) if affine else None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, (self._size,), self.weight, self.bias, self._eps)
