"""ERNIE 4.5: Llama that turns neighbouring dimensions, and the same with experts."""

from typing import Any

import torch
from torch.nn import functional

from vllm_rocm.kernels.interface import Routing
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.mlp import GatedMLP
from vllm_rocm.layers.moe import MixtureOfExperts
from vllm_rocm.models.llama import FeedForward, Llama


class Ernie(Llama):
    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        return {"qkv_bias": hf.use_bias, "out_bias": hf.use_bias, "rotation": "interleaved"}

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        return GatedMLP(ctx, f"{name}.mlp", hf.intermediate_size, hf.use_bias)


class ErnieMoe(Ernie):
    SPARE = rf"{Llama.SPARE}|^model\.mtp_"  # the draft head

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        within = hf.moe_layer_start_index <= layer <= hf.moe_layer_end_index
        if not within or (layer + 1) % hf.moe_layer_interval:
            return super().feed_forward(ctx, name, hf, layer)
        name, count, inner = f"{name}.mlp", hf.moe_num_experts, hf.moe_intermediate_size
        # This router was trained in float32, and picks other experts in 16 bits.
        gate = ctx.replicated(f"{name}.gate.weight", count, hf.hidden_size, dtype=torch.float32)
        bias_name = f"{name}.moe_statics.e_score_correction_bias"
        bias = ctx.replicated(bias_name, 1, count, dtype=torch.float32)[0]
        shared = None
        if width := inner * (hf.moe_num_shared_experts or 0):
            shared = GatedMLP(ctx, f"{name}.shared_experts", width, hf.use_bias)
        return MixtureOfExperts(
            ctx,
            f"{name}.experts",
            count,
            inner,
            lambda x: functional.linear(x.float(), gate),
            Routing(hf.moe_k, hf.moe_norm_min, bias),
            shared=shared,
        )
