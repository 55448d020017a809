"""Kimi Linear: delta attention with a decay for each channel, beside latent attention without RoPE.

Kimi K3's text model has the same architecture's name. Keys that transformers ignores switch on its
attention residuals, latent experts, SiTU, and other gates in both kinds of attention.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.kernels.arguments import SILU, Gate
from vllm_rocm.kernels.encodings.base import widened
from vllm_rocm.kernels.states import DeltaShape
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.gated_delta import DeltaNames, GatedDelta
from vllm_rocm.layers.latent_experts import LatentExperts
from vllm_rocm.layers.mlp import GatedMLP
from vllm_rocm.layers.step_input import StepInput, only
from vllm_rocm.models.deepseek import latent_attention
from vllm_rocm.models.family import check_fixed
from vllm_rocm.models.llama import Attention, FeedForward, Llama
from vllm_rocm.models.mixtures import (
    check_sigmoid_routing,
    rename_numbered,
    sigmoid_experts,
    sigmoid_routing,
)
from vllm_rocm.ops.attention_residual import AttentionResidual
from vllm_rocm.weights.checkpoint import Checkpoint

_LAYER_LISTS = ("kda_layers", "full_attn_layers")  # which count from 1
_DELTA_KEYS = (
    *(*_LAYER_LISTS, "num_heads", "head_dim", "short_conv_kernel_size"),
    *("gate_lower_bound", "use_full_rank_gate"),
)
# Other values would mean other arithmetic.
_FIXED = {
    "dsa_config": None,
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
    "attention_bias": False,
}
_LATENT_EPS = 1e-6  # whatever the config says, both in the makers' code and in transformers


class KimiLinear(Llama):
    LAYER_TYPES = ("full_attention", "linear_attention")

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        super().__init__(ctx, hf, tied)
        self._block_layers: int = getattr(hf, "attn_res_block_size", None) or 0
        if not self._block_layers:
            return
        size, names = hf.hidden_size, ("self_attention_res", "mlp_res")
        self._most_sums = 1 + -(-len(self.layers) // self._block_layers)  # the first: the embedding
        kernel = ctx.kernel(AttentionResidual(ctx.shape.dtype, size, self._most_sums))

        def mixer(name: str) -> Callable[[Tensor, Tensor, bool], Tensor]:
            weight = ctx.replicated(f"model.{name}_norm.weight", size)
            query = ctx.replicated(f"model.{name}_proj.weight", 1, size)[0]
            return lambda x, sums, begins: kernel(x, sums, weight, query, hf.rms_norm_eps, begins)

        indices = range(len(self.layers))
        self._mixers = [[mixer(f"layers.{at}.{name}") for name in names] for at in indices]
        self._last_mixer = mixer("output_attn_res")

    @staticmethod
    def respell(values: dict[str, Any]) -> None:
        """No RoPE applies, and an override may have left fewer layers than the lists have."""
        values.pop("rope_scaling", None)
        values["rope_parameters"] = {"rope_type": "default", "rope_theta": 1.0}
        delta = values["linear_attn_config"] = dict(values.get("linear_attn_config") or {})
        for name in delta.keys() & _LAYER_LISTS:
            layers = (checks.integer(name, each, 1) for each in checks.items(name, delta[name]))
            delta[name] = [at for at in layers if at <= values.get("num_hidden_layers", at)]

    @staticmethod
    def check(hf: Any) -> None:
        check_fixed(hf, _FIXED)
        check_sigmoid_routing(hf, checks.integer("num_experts", hf.num_local_experts, 1))
        checks.one_of("hidden_act", hf.hidden_act, ("silu", "situ"))
        if hf.n_group > 1:
            checks.one_of("use_grouped_topk", getattr(hf, "use_grouped_topk", True), (True,))
        for name in ("q_lora_rank", "attn_res_block_size", "routed_expert_hidden_size"):
            if (value := getattr(hf, name, None)) is not None:
                checks.integer(name, value, 1)
        for name in ("activation_situ_beta", "activation_situ_linear_beta"):
            if (value := getattr(hf, name, None)) is not None:
                checks.positive(name, value)
        for name in hf.linear_attn_config:
            checks.one_of("A key of linear_attn_config", name, _DELTA_KEYS)
        if (bound := hf.linear_attn_config.get("gate_lower_bound")) is not None and not bound < 0:
            raise checks.invalid("gate_lower_bound", "below 0", bound)

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        rename_numbered(checkpoint)
        # transformers saves the dense blocks under that name too.
        checkpoint.rename(r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)", ".mlp.")
        for name in checkpoint.matching(r"_conv1d\.weight$"):
            checkpoint.replace(name, {name: lambda x: x.squeeze(1)})
        heads = hf.linear_num_heads
        for name in checkpoint.matching(r"\.A_log$"):  # K3's files pad it with zeros
            if widened(checkpoint.entries[name].read()).flatten()[heads:].any():
                raise ValueError(f"{name} has more rates than the {heads} heads")
            checkpoint.replace(name, {name: lambda x: x.flatten()[:heads]})

    def attention(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> Attention:
        name, options = f"{name}.self_attn", hf.linear_attn_config
        if hf.layer_types[layer] == "full_attention":
            gated = bool(getattr(hf, "mla_use_output_gate", False))
            return latent_attention(ctx, name, hf, eps=_LATENT_EPS, rotates=False, gated=gated)
        inputs = {c: f"{c}_proj" for c in "qkvb"} | {"a": "f_a_proj", "z": "g_proj"}
        widenings = {"a": "f_b_proj"}
        if not options.get("use_full_rank_gate"):
            inputs["z"], widenings["z"] = "g_a_proj", "g_b_proj"
        names = DeltaNames(inputs, "{}_conv1d", "o_norm", "o_proj", widenings)
        heads, size, taps = hf.linear_num_heads, hf.linear_head_dim, hf.linear_conv_kernel_dim
        least = float(options.get("gate_lower_bound") or 0)
        shape = DeltaShape(heads, heads, size, size, taps, by_channel=True, least_log_decay=least)
        return GatedDelta(ctx, name, names, shape, hf.rms_norm_eps)

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        gate, count, inner = _gate(hf), hf.num_local_experts, hf.moe_intermediate_size
        dense = partial(GatedMLP, ctx, activation=gate, bias=False)
        if hf.mlp_layer_types[layer] == "dense":
            return dense(f"{name}.mlp", hf.intermediate_size)
        name = f"{name}.block_sparse_moe"
        if (width := getattr(hf, "routed_expert_hidden_size", None)) is None:
            return sigmoid_experts(ctx, name, hf, count, gate)
        shared = dense(f"{name}.shared_experts", inner * hf.n_shared_experts, after_rms_norm=False)
        eps = hf.rms_norm_eps if getattr(hf, "latent_moe_use_norm", False) else None
        routing = sigmoid_routing(ctx, name, hf, count)
        return LatentExperts(
            ctx, name, count, inner, gate, routing, shared=shared, width=width, eps=eps
        )

    def angles(self, step: StepInput) -> None:
        return None

    def forward(self, step: StepInput) -> Tensor:
        if not self._block_layers:
            return super().forward(step)
        x, count = self.embed(step.token_ids), 1
        sums = x.new_empty(len(x), self._most_sums, x.shape[1])
        for index, (first_norm, attention, second_norm, mlp) in enumerate(self.layers):
            first_mixer, second_mixer = self._mixers[index]
            wanted = step.wanted if index == len(self.layers) - 1 else None
            normalized, _ = first_norm.for_next_gemm(
                first_mixer(x, sums[:, :count], not index), None
            )
            x, sums = attention(normalized, None, step, wanted), only(wanted, sums)
            count += (begins := index % self._block_layers == 0)
            # A router folds its norm only together with a residual add.
            x = mlp(second_norm(second_mixer(x, sums[:, :count], begins)))
        return self.norm(self._last_mixer(x, sums, False))


def _gate(hf: Any) -> Gate:
    if hf.hidden_act == "silu":
        return SILU
    limit, up_limit = (getattr(hf, f"activation_situ_{n}", None) for n in ("beta", "linear_beta"))
    return Gate("soft", float(limit or 1), up_limit=float(up_limit or 0))
