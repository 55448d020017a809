"""Normalization."""

from torch import Tensor
from torch.nn import functional

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.fp8 import Matrix
from vllm_rocm.layers.context import LayerContext


class RMSNorm:
    def __init__(self, ctx: LayerContext, name: str, eps: float) -> None:
        self._rms_norm, self._eps, ctx.use.rms_norm = ctx.kernels.rms_norm, eps, True
        self.weight = ctx.replicated(f"{name}.weight", ctx.use.shape.hidden_size)

    def __call__(
        self, x: Tensor, residual: Tensor | None, fp8: Fp8Config | None = None
    ) -> tuple[Matrix, Tensor]:
        """Adds x to the residual stream, or starts it. Returns its norm, and the stream."""
        normalized = self._rms_norm(x, self.weight, self._eps, residual, fp8)
        return normalized, x if residual is None else residual


class LayerNorm:
    def __init__(self, ctx: LayerContext, name: str, eps: float, affine: bool = True) -> None:
        self._size, self._eps = ctx.use.shape.hidden_size, eps
        self.weight = ctx.replicated(f"{name}.weight", self._size) if affine else None
        self.bias = ctx.replicated(f"{name}.bias", self._size) if affine else None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, (self._size,), self.weight, self.bias, self._eps)
