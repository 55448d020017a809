"""Mixtral: Mistral with experts."""

from typing import Any

from vllm_rocm.kernels.arguments import Routing
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.moe import MixtureOfExperts, linear_router
from vllm_rocm.models.llama import FeedForward
from vllm_rocm.models.mistral import Mistral
from vllm_rocm.weights.checkpoint import Checkpoint, split_experts


class Mixtral(Mistral):
    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        """From the names that transformers uses in memory, which a saved state dict has."""
        split_experts(checkpoint)
        checkpoint.rename(r"\.mlp\.", ".block_sparse_moe.")
        for projection, name in (("gate", "w1"), ("up", "w3"), ("down", "w2")):
            checkpoint.rename(rf"\.{projection}_proj\.", f".{name}.")

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        name, count = f"{name}.block_sparse_moe", hf.num_local_experts
        return MixtureOfExperts(
            ctx,
            f"{name}.experts",
            count,
            hf.intermediate_size,
            hf.hidden_act,
            linear_router(ctx, f"{name}.gate", count),
            Routing(hf.num_experts_per_tok, least_total=0.0),
            names=("w1", "w3", "w2"),
        )
