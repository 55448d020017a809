"""A mixture of experts, one expert at a time. It reads the routes on the host, so no graphs."""

import torch
from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.fp8 import Matrix, Scaled
from vllm_rocm.kernels.interface import Routes, Routing
from vllm_rocm.kernels.reference import dense


def route(logits: Tensor, routing: Routing) -> Routes:
    """Ties go to the lower expert. A row of NaN gets NaN weights, but real and distinct experts."""
    shares = logits.float().softmax(dim=-1)
    scores = logits.float() if routing.bias is None else shares + routing.bias
    order = scores.nan_to_num(0.0).argsort(dim=-1, descending=True, stable=True)
    ids = order[:, : routing.top_k]
    weights = shares.gather(1, ids)
    if routing.least_total is not None:
        weights /= weights.sum(dim=-1, keepdim=True).clamp(min=routing.least_total)
    first, end = routing.held or (0, logits.shape[1])
    away = (ids < first) | (ids >= end)
    return (ids.masked_fill(away, end) - first).int().contiguous(), weights.masked_fill_(away, 0)


def experts(
    x: Tensor, routes: Routes, gate_up: Matrix, down: Matrix, fp8: Fp8Config | None
) -> Tensor:
    """The weighted sum of each token's experts. With `fp8`, both GEMMs' inputs are quantized."""
    ids, weights = routes[0].flatten(), routes[1].flatten()
    out = torch.zeros_like(x, dtype=torch.float32)
    groups = ids.argsort().split(ids.bincount().tolist())
    for expert, pairs in enumerate(groups[: down.shape[0]]):
        if len(pairs):
            tokens = pairs // routes[0].shape[1]
            inner = _linear(dense.quantized(x[tokens], fp8), gate_up[expert])
            result = _linear(dense.silu_and_mul(inner, fp8), down[expert])
            out.index_add_(0, tokens, result * weights[pairs, None])
    return out.to(x.dtype)


def _linear(x: Matrix, weight: Matrix) -> Tensor:
    if isinstance(weight, Scaled):
        return dense.fp8_linear(x, weight, None)
    assert isinstance(x, Tensor)
    return dense.linear(x, weight, None)
