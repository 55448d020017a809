"""ERNIE 4.5: Llama that turns neighbouring dimensions, and the same with experts."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch.nn import functional

from vllm_rocm.kernels.arguments import Routing
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Linear
from vllm_rocm.layers.mlp import GatedMLP
from vllm_rocm.layers.moe import MixtureOfExperts
from vllm_rocm.layers.norm import RMSNorm
from vllm_rocm.models.llama import DraftHead, FeedForward, Llama
from vllm_rocm.weights.checkpoint import Checkpoint, split_experts
from vllm_rocm.weights.projection import Projection


class Ernie(Llama):
    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        return {"qkv_bias": hf.use_bias, "out_bias": hf.use_bias, "rotation": "interleaved"}

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        return GatedMLP(ctx, f"{name}.mlp", hf.intermediate_size, hf.hidden_act, hf.use_bias)


class ErnieMoe(Ernie):
    DRAFT_HEAD = r"^model\.mtp_"

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        super().__init__(ctx, hf, tied)
        if not ctx.wants_draft_head:
            return
        ctx = replace(ctx, in_draft_head=True)
        name, size = "model.mtp_block.0", hf.hidden_size
        dense = partial(super().feed_forward, ctx, name, hf, 0)
        layer = self._layer(ctx, name, hf, 0, dense)
        embedding_norm, hidden_norm = (
            RMSNorm(ctx, f"model.mtp_{part}_norm.0", hf.rms_norm_eps) for part in ("emb", "hidden")
        )
        projection = Projection("model.mtp_linear_proj.0", size, 2 * size)
        joining = Linear(ctx, projection, bias=hf.use_bias)
        # As in Baidu's loader, the model's last norm follows the head too.
        self.draft_head = DraftHead(embedding_norm, hidden_norm, joining, layer, self.norm)

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        split_experts(checkpoint)
        checkpoint.rename(r"\.gate\.moe_statics\.", ".moe_statics.")

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        within = hf.moe_layer_start_index <= layer <= hf.moe_layer_end_index
        if not within or (layer + 1) % hf.moe_layer_interval:
            return super().feed_forward(ctx, name, hf, layer)
        name = f"{name}.mlp"
        return mixture(ctx, name, hf, hf.moe_intermediate_size, f"{name}.shared_experts")


def mixture(
    ctx: LayerContext, name: str, hf: Any, inner: int, shared_name: str = ""
) -> MixtureOfExperts:
    count, shared = hf.moe_num_experts, None
    # This router was trained in float32, and picks other experts in 16 bits.
    gate = ctx.replicated(f"{name}.gate.weight", count, hf.hidden_size, dtype="float32")
    bias_name = f"{name}.moe_statics.e_score_correction_bias"
    bias = ctx.replicated(bias_name, 1, count, dtype="float32")[0]
    if shared_name and (width := inner * (hf.moe_num_shared_experts or 0)):
        shared = GatedMLP(ctx, shared_name, width, hf.hidden_act, hf.use_bias)
    return MixtureOfExperts(
        ctx,
        f"{name}.experts",
        count,
        inner,
        hf.hidden_act,
        lambda x: functional.linear(x.float(), gate),
        Routing(hf.moe_k, hf.moe_norm_min, bias),
        shared=shared,
    )
