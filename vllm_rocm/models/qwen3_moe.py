"""Qwen3 with experts in all or some of its layers."""

from typing import Any

from vllm_rocm.layers.context import LayerContext
from vllm_rocm.models.llama import FeedForward
from vllm_rocm.models.mixtures import softmax_experts
from vllm_rocm.models.qwen3 import Qwen3
from vllm_rocm.weights.checkpoint import Checkpoint, split_experts


class Qwen3Moe(Qwen3):
    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        # Qwen3-VL's are published with their inputs first.
        size, inner = hf.hidden_size, hf.moe_intermediate_size
        for down in checkpoint.matching(r"\.experts\.down_proj$"):
            names = down.replace("down_proj", "gate_up_proj"), down
            shapes = [each.shape[1:] for each in map(checkpoint.entries.get, names) if each]
            for name in names if shapes == [(size, 2 * inner), (inner, size)] else ():
                checkpoint.transpose(name, keeps_blocks=True)
        split_experts(checkpoint)

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        if is_dense(hf, layer):
            return super().feed_forward(ctx, name, hf, layer)
        count, inner = hf.num_experts, hf.moe_intermediate_size
        return softmax_experts(ctx, f"{name}.mlp", hf, count, inner, normalized=hf.norm_topk_prob)


def is_dense(hf: Any, layer: int) -> bool:
    return (
        not hf.num_experts
        or layer in hf.mlp_only_layers
        or (layer + 1) % hf.decoder_sparse_step > 0
    )
