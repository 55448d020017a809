"""Mixtral: Mistral with experts."""

from typing import Any

from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.mlp import GATED_NAMES
from vllm_rocm.models.llama import FeedForward
from vllm_rocm.models.mistral import Mistral
from vllm_rocm.models.mixtures import NUMBERED_NAMES, softmax_experts
from vllm_rocm.weights.checkpoint import Checkpoint, split_experts


class Mixtral(Mistral):
    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        """From the names that transformers uses in memory, which a saved state dict has."""
        split_experts(checkpoint)
        checkpoint.rename(r"\.mlp\.", ".block_sparse_moe.")
        for usual, numbered in zip(GATED_NAMES, NUMBERED_NAMES, strict=True):
            checkpoint.rename(rf"\.{usual}\.", f".{numbered}.")

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        name, count = f"{name}.block_sparse_moe", hf.num_local_experts
        return softmax_experts(ctx, name, hf, count, hf.intermediate_size, names=NUMBERED_NAMES)
