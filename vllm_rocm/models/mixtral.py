"""Mixtral: Mistral with experts."""

from typing import Any

from vllm_rocm.kernels.interface import Routing
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.moe import MixtureOfExperts, linear_router
from vllm_rocm.models.llama import FeedForward
from vllm_rocm.models.mistral import Mistral


class Mixtral(Mistral):
    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        name, count = f"{name}.block_sparse_moe", hf.num_local_experts
        return MixtureOfExperts(
            ctx,
            f"{name}.experts",
            count,
            hf.intermediate_size,
            linear_router(ctx, f"{name}.gate", count),
            Routing(hf.num_experts_per_tok, least_total=0.0),
            names=("w1", "w3", "w2"),
        )
