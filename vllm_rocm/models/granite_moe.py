"""Granite with experts: Llama, with a constant factor at four places."""

from typing import Any

from torch import Tensor

from vllm_rocm.layers.context import LayerContext
from vllm_rocm.models.llama import FeedForward, Llama
from vllm_rocm.models.mixtures import softmax_experts
from vllm_rocm.weights.checkpoint import Checkpoint, split_experts


class GraniteMoe(Llama):
    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        super().__init__(ctx, hf, tied)
        self._embedding_factor = hf.embedding_multiplier
        self._branch_factor = hf.residual_multiplier
        self._logits_divisor = hf.logits_scaling

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        split_experts(checkpoint, "input_linear.weight", "output_linear.weight")
        split_experts(checkpoint)
        checkpoint.rename(r"\.router\.weight$", ".router.layer.weight")

    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        return super().attention_options(hf, layer) | {"scale": hf.attention_multiplier}

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        name, count = f"{name}.block_sparse_moe", hf.num_local_experts
        return softmax_experts(ctx, name, hf, count, hf.intermediate_size, router="router.layer")

    def embed(self, token_ids: Tensor) -> Tensor:
        return super().embed(token_ids).mul_(self._embedding_factor)

    def branch(self, x: Tensor) -> Tensor:
        return x.mul_(self._branch_factor)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden).div_(self._logits_divisor)
