"""Llama, and the decoder that the families like it share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from vllm_rocm.kernels.arguments import Angles
from vllm_rocm.layers.attention import SelfAttention
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.mlp import GatedMLP
from vllm_rocm.layers.moe import MixtureOfExperts
from vllm_rocm.layers.norm import RMSNorm
from vllm_rocm.layers.rotary import Rotary
from vllm_rocm.layers.step_input import StepInput, only
from vllm_rocm.models.family import Model

FeedForward = GatedMLP | MixtureOfExperts


class Layer(NamedTuple):
    first_norm: RMSNorm
    attention: SelfAttention
    second_norm: RMSNorm
    mlp: FeedForward


class Llama(Model):
    EMBEDDING = "model.embed_tokens"

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        super().__init__(ctx, hf, tied)
        self.head_size = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
        share = hf.rope_parameters.get("partial_rotary_factor", 1) if self.ROTATES_PARTLY else 1
        self.rotated = int(self.head_size * share)
        self.rotary = Rotary(hf, self.rotated, ctx.device)
        self.layers = []
        for index in range(hf.num_hidden_layers):
            name = f"model.layers.{index}"
            mlp = partial(self.feed_forward, ctx, name, hf, index)
            self.layers.append(self._layer(ctx, name, hf, index, mlp))
        self.norm = RMSNorm(ctx, "model.norm", hf.rms_norm_eps)

    def _layer(
        self, ctx: LayerContext, name: str, hf: Any, index: int, make_mlp: Callable[[], FeedForward]
    ) -> Layer:
        sizes = {"heads": hf.num_attention_heads, "kv_heads": hf.num_key_value_heads}
        options = {**sizes, "head_size": self.head_size, **self.attention_options(hf, index)}
        attention = SelfAttention(ctx, f"{name}.self_attn", after_rms_norm=True, **options)
        mlp, norm = make_mlp(), partial(RMSNorm, ctx, eps=hf.rms_norm_eps)
        first_norm = attention.input_norm = norm(f"{name}.input_layernorm", next_gemm=attention.qkv)
        second_norm = norm(f"{name}.post_attention_layernorm", next_gemm=mlp.first_gemm)
        return Layer(first_norm, attention, second_norm, mlp)

    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        return {"qkv_bias": hf.attention_bias, "out_bias": hf.attention_bias}

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        bias = getattr(hf, "mlp_bias", False)
        return GatedMLP(ctx, f"{name}.mlp", hf.intermediate_size, hf.hidden_act, bias)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embedding.embed(token_ids)

    def angles(self, step: StepInput) -> Angles:
        return self.rotary(step)

    def branch(self, x: Tensor) -> Tensor:
        """What an attention or feed-forward output adds to the residual stream."""
        return x

    def forward(self, step: StepInput) -> Tensor:
        return self._decode(self.embed(step.token_ids), self.layers, step)

    def _decode(self, x: Tensor, layers: list[Layer], step: StepInput) -> Tensor:
        residual, angles = None, self.angles(step)
        for layer in layers:
            first_norm, attention, second_norm, mlp = layer
            # Once the last layer has their keys and values, most tokens of a prompt are done.
            wanted = step.wanted if layer is layers[-1] else None
            normalized, residual = first_norm.for_next_gemm(x, residual)
            x = self.branch(attention(normalized, angles, step, wanted))
            normalized, residual = second_norm.for_next_gemm(x, only(wanted, residual))
            x = self.branch(mlp(normalized))
        return self.norm(x, residual)
