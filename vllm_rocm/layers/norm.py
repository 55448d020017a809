"""Normalization."""

from torch import Tensor

from vllm_rocm.layers.context import LayerContext


class RMSNorm:
    def __init__(self, ctx: LayerContext, name: str, size: int, eps: float) -> None:
        self._rms_norm, self._eps = ctx.kernels.rms_norm, eps
        self.weight = ctx.replicated(f"{name}.weight", size)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds x to the residual stream, or starts it. Returns its norm, and the stream."""
        return self._rms_norm(
            x, self.weight, self._eps, residual
        ), x if residual is None else residual
