"""OPT."""

from functools import partial
from typing import Any

from torch import Tensor

from vllm_rocm.layers.attention import SelfAttention
from vllm_rocm.layers.classic_block import ClassicBlock
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Linear
from vllm_rocm.layers.mlp import PlainMLP
from vllm_rocm.layers.norm import LayerNorm
from vllm_rocm.layers.step_input import StepInput, only
from vllm_rocm.models.family import Model
from vllm_rocm.weights.projection import Projection

_UNUSED_POSITIONS = 2  # at the start of their table


class OPT(Model):
    EMBEDDING = "model.decoder.embed_tokens"
    SPARE = r"decoder\.version$"
    LEARNS_POSITIONS = True

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        super().__init__(ctx, hf, tied)
        root, hidden, width = "model.decoder", hf.hidden_size, hf.word_embed_proj_dim
        norm = partial(LayerNorm, ctx, eps=1e-5, affine=hf.layer_norm_elementwise_affine)
        rows, bias = hf.max_position_embeddings + _UNUSED_POSITIONS, hf.enable_bias
        table = ctx.replicated(f"{root}.embed_positions.weight", rows, hidden)
        self.positions = table[_UNUSED_POSITIONS:]
        self.project_in = self.project_out = self.norm = None
        if width != hidden:
            self.project_in = Linear(ctx, Projection(f"{root}.project_in", hidden, width))
            self.project_out = Linear(ctx, Projection(f"{root}.project_out", width, hidden))
        self.layers: list[ClassicBlock] = []
        for index in range(hf.num_hidden_layers):
            name = f"{root}.layers.{index}"
            attention = SelfAttention(
                ctx,
                f"{name}.self_attn",
                heads=hf.num_attention_heads,
                out_name="out_proj",
                qkv_bias=bias,
                out_bias=bias,
                rotation=None,
            )
            block = ClassicBlock(
                norm(f"{name}.self_attn_layer_norm"),
                attention,
                norm(f"{name}.final_layer_norm"),
                PlainMLP(
                    ctx, f"{name}.fc1", f"{name}.fc2", hf.ffn_dim, hf.activation_function, bias
                ),
                "branch" if hf.do_layer_norm_before else "after",
            )
            if self.layers and not hf.do_layer_norm_before:
                attention.input_norm = self.layers[-1].second_norm
            self.layers.append(block)
        if hf.do_layer_norm_before and not hf._remove_final_layer_norm:  # noqa: SLF001
            self.norm = norm(f"{root}.final_layer_norm")

    def forward(self, step: StepInput) -> Tensor:
        x = self.embedding.embed(step.token_ids)
        x = (self.project_in(x) if self.project_in else x).add_(self.positions[step.positions])
        for layer in self.layers:
            x = layer(x, step)
        x = only(step.wanted, x)
        x = self.norm(x) if self.norm else x
        return self.project_out(x) if self.project_out else x
