"""Qwen3.5 and Qwen3-Next: most layers keep a state, and the rest have gated attention."""

from dataclasses import replace
from functools import partial
from typing import Any

from vllm_rocm import checks
from vllm_rocm.kernels.arguments import Routing
from vllm_rocm.kernels.states import DeltaShape
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.gated_delta import DeltaNames, GatedDelta
from vllm_rocm.layers.linear import Linear
from vllm_rocm.layers.mlp import GatedMLP
from vllm_rocm.layers.moe import MixtureOfExperts, gating_router
from vllm_rocm.layers.norm import RMSNorm
from vllm_rocm.models.llama import Attention, DraftHead, FeedForward, Llama
from vllm_rocm.models.qwen3_moe import is_dense
from vllm_rocm.weights.checkpoint import Checkpoint, split_experts, split_rows
from vllm_rocm.weights.projection import Projection

_NAMES = DeltaNames({c: f"in_proj_{c}" for c in "qkvzba"}, "conv1d_{}", "norm", "out_proj")
_SILU = ("silu", "swish")


class Qwen35(Llama):
    DRAFT_HEAD = r"^mtp\."
    LAYER_TYPES = ("full_attention", "linear_attention")
    NORM_OFFSET = 1.0
    ROTATES_PARTLY = True

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        super().__init__(ctx, hf, tied)
        if not ctx.wants_draft_head:
            return
        ctx, name = replace(ctx, in_draft_head=True), "mtp.layers.0"
        mlp = partial(self.feed_forward, ctx, name, hf, 0)
        norm = partial(RMSNorm, ctx, eps=hf.rms_norm_eps, offset=self.NORM_OFFSET)
        self.draft_head = DraftHead(
            norm("mtp.pre_fc_norm_embedding"),
            norm("mtp.pre_fc_norm_hidden"),
            Linear(ctx, Projection("mtp.fc", hf.hidden_size, 2 * hf.hidden_size)),
            self._layer(ctx, name, hf, hf.layer_types.index("full_attention"), mlp),
            norm("mtp.norm"),
        )

    @staticmethod
    def check(hf: Any) -> None:
        keys, values = hf.linear_num_key_heads, hf.linear_num_value_heads
        if values % keys:
            raise ValueError(f"Its {values} linear value heads cannot share {keys} key heads")
        # transformers ignores the last two, but other values would mean other arithmetic.
        checks.one_of("hidden_act", hf.hidden_act, _SILU)
        checks.one_of("output_gate_type", getattr(hf, "output_gate_type", None) or "silu", _SILU)
        checks.one_of("attn_output_gate", getattr(hf, "attn_output_gate", True), (True,))

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        split = partial(split_rows, checkpoint)
        groups, value_heads = hf.linear_num_key_heads, hf.linear_num_value_heads
        keys, values = groups * hf.linear_key_head_dim, value_heads * hf.linear_value_head_dim
        for name in checkpoint.matching(r"\.conv1d\.weight$"):
            checkpoint.replace(name, {name: lambda x: x.squeeze(1)})
        split("conv1d", conv1d_q=keys, conv1d_k=keys, conv1d_v=values)
        split("in_proj_qkv", in_proj_q=keys, in_proj_k=keys, in_proj_v=values)
        split("q_proj", hf.num_attention_heads, q_proj=1, q_gate=1)
        split_experts(checkpoint)
        # Qwen3-Next has these instead, with a group of rows for each key head.
        key, value = keys // groups, values // groups
        split(
            "in_proj_qkvz", groups, in_proj_q=key, in_proj_k=key, in_proj_v=value, in_proj_z=value
        )
        split("in_proj_ba", groups, in_proj_b=1, in_proj_a=1)

    def attention(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> Attention:
        if hf.layer_types[layer] == "full_attention":
            return super().attention(ctx, name, hf, layer)
        heads = hf.linear_num_key_heads, hf.linear_num_value_heads
        sizes = hf.linear_key_head_dim, hf.linear_value_head_dim
        shape = DeltaShape(*heads, *sizes, hf.linear_conv_kernel_dim)
        return GatedDelta(ctx, f"{name}.linear_attn", _NAMES, shape, hf.rms_norm_eps)

    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        norms = {"head_norm_eps": hf.rms_norm_eps, "head_norm_offset": self.NORM_OFFSET}
        return {
            **super().attention_options(hf, layer),
            **norms,
            "rotated": self.rotated,
            "gated": True,
        }


class Qwen35Moe(Qwen35):
    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        return _experts(ctx, f"{name}.mlp", hf, normalized=True)


class Qwen3Next(Qwen35):
    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        if is_dense(hf, layer):
            return super().feed_forward(ctx, name, hf, layer)
        return _experts(ctx, f"{name}.mlp", hf, normalized=hf.norm_topk_prob)


def _experts(ctx: LayerContext, name: str, hf: Any, *, normalized: bool) -> MixtureOfExperts:
    count, width, kind = hf.num_experts, hf.shared_expert_intermediate_size, hf.hidden_act
    return MixtureOfExperts(
        ctx,
        f"{name}.experts",
        count,
        hf.moe_intermediate_size,
        kind,
        gating_router(ctx, f"{name}.gate", count, f"{name}.shared_expert_gate"),
        Routing(hf.num_experts_per_tok, least_total=0.0 if normalized else None),
        shared=GatedMLP(ctx, f"{name}.shared_expert", width, kind, False, after_rms_norm=False),
        gates_shared=True,
    )
