"""Gemma 2 and 3, and the decoder that Gemma 4 shares: a norm on both sides of every branch."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from vllm_rocm.kernels.arguments import Sandwich
from vllm_rocm.layers.attention import SelfAttention
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Linear
from vllm_rocm.layers.mlp import GatedMLP
from vllm_rocm.layers.norm import SandwichNorms
from vllm_rocm.layers.rotary import Rotary
from vllm_rocm.layers.step_input import StepInput, only
from vllm_rocm.models.family import Model
from vllm_rocm.models.mistral import window_of

# From its input, the stream, and the layer's part of `layer_inputs`.
Branch = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class FeedForward(NamedTuple):
    """All that follows attention in a layer."""

    run: Branch
    first_gemm: Linear
    last_norm: str  # the name of the one for its result


class Layer(NamedTuple):
    attention: SelfAttention
    rotary: Rotary
    after_attention: SandwichNorms
    mlp: FeedForward
    after_mlp: SandwichNorms


class Gemma2(Model):
    EMBEDDING = "model.embed_tokens"
    NORM_OFFSET: ClassVar[float] = 1.0  # its norms multiply by this plus their weights
    CAUSAL: ClassVar[tuple[str, ...]] = ()  # the types of layer that stay so within an image

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        super().__init__(ctx, hf, tied, hf.final_logit_softcapping)
        self._embedding_factor = rounded(hf.hidden_size**0.5, ctx)
        names = [f"model.layers.{index}" for index in range(hf.num_hidden_layers)]
        self.attentions: list[SelfAttention] = []
        for index, name in enumerate(names):
            options = self.attention_options(hf, index)
            if ctx.vision and hf.layer_types[index] not in self.CAUSAL:
                options["two_way"] = ctx.vision.two_way
            self.attentions.append(SelfAttention(ctx, f"{name}.self_attn", **options))
        one = torch.ones(1, dtype=getattr(torch, ctx.shape.dtype), device=ctx.device)

        def norms(
            branch: str | None, stream: str, next_gemm: Linear | None, scalar: Tensor = one
        ) -> SandwichNorms:
            after = ctx.replicated(f"{stream}.weight", hf.hidden_size)
            before = ctx.replicated(f"{branch}.weight", hf.hidden_size) if branch else after
            sandwich = Sandwich(before, after, scalar, hf.rms_norm_eps, self.NORM_OFFSET)
            return SandwichNorms(ctx, sandwich, next_gemm)

        inputs = [
            (f"{name}.input_layernorm", attention.qkv)
            for name, attention in zip(names, self.attentions, strict=True)
        ]
        self.first_norm = last = norms(None, *inputs[0])
        self.rotaries = {kind: self.rotary(ctx, hf, kind) for kind in dict.fromkeys(hf.layer_types)}
        self.layers = []
        for index, following in enumerate([*inputs[1:], ("model.norm", None)]):
            name, attention = names[index], self.attentions[index]
            attention.input_norm, mlp = last, self.feed_forward(ctx, name, hf, index)
            middle = norms(
                f"{name}.post_attention_layernorm",
                f"{name}.pre_feedforward_layernorm",
                mlp.first_gemm,
            )
            last = norms(mlp.last_norm, *following, self.layer_scalar(ctx, name, one))
            rotary = self.rotaries[hf.layer_types[index]]
            self.layers.append(Layer(attention, rotary, middle, mlp, last))

    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        return common_attention(hf, layer) | {
            "scale": hf.query_pre_attn_scalar**-0.5,
            "cap": hf.attn_logit_softcapping,
        }

    def rotary(self, ctx: LayerContext, hf: Any, layer_type: str) -> Rotary:
        return Rotary(hf, hf.head_dim, ctx.device)

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        mlp = gated_mlp(ctx, name, hf, hf.intermediate_size)
        return FeedForward(
            lambda x, *_: mlp(x), mlp.first_gemm, f"{name}.post_feedforward_layernorm"
        )

    def layer_scalar(self, ctx: LayerContext, name: str, one: Tensor) -> Tensor:
        """What multiplies the stream at the end of a layer."""
        return one

    def layer_inputs(self, step: StepInput, embedded: Tensor) -> Tensor | None:
        """[tokens, layers, ...]: what each layer is told of the tokens directly."""
        return None

    def forward(self, step: StepInput) -> Tensor:
        stream = step.with_images(self.embedding.embed(step.token_ids).mul_(self._embedding_factor))
        angles = {rotary: rotary(step) for rotary in self.rotaries.values()}
        x, inputs = self.first_norm(stream, None), self.layer_inputs(step, stream)
        for index, layer in enumerate(self.layers):
            # Once the last layer has their keys and values, most tokens of a prompt are done.
            wanted = step.wanted if layer is self.layers[-1] else None
            x, stream = layer.attention(x, angles[layer.rotary], step, wanted), only(wanted, stream)
            own = None if inputs is None else only(wanted, inputs[:, index])
            x = layer.after_mlp(
                layer.mlp.run(layer.after_attention(x, stream), stream, own), stream
            )
        return x


class Gemma3(Gemma2):
    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        norms = {"head_norm_eps": hf.rms_norm_eps, "head_norm_offset": self.NORM_OFFSET}
        return super().attention_options(hf, layer) | norms | {"cap": None}

    def rotary(self, ctx: LayerContext, hf: Any, layer_type: str) -> Rotary:
        return Rotary(hf, hf.head_dim, ctx.device, layer_type)


def common_attention(hf: Any, layer: int) -> dict[str, Any]:
    return {
        "heads": hf.num_attention_heads,
        "kv_heads": hf.num_key_value_heads,
        "head_size": hf.head_dim,
        "qkv_bias": hf.attention_bias,
        "out_bias": hf.attention_bias,
        "window": window_of(hf, layer),
    }


def gated_mlp(ctx: LayerContext, layer_name: str, hf: Any, inner: int) -> GatedMLP:
    return GatedMLP(
        ctx, f"{layer_name}.mlp", inner, hf.hidden_activation, False, after_rms_norm=False
    )


def rounded(factor: float, ctx: LayerContext) -> float:
    """Gemma was trained with its embeddings' factors in the model's own type."""
    return float(torch.tensor(factor, dtype=getattr(torch, ctx.shape.dtype)))
