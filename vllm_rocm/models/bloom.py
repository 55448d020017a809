"""Bloom, whose attention fades with distance (ALiBi) and knows no other positions."""

from functools import partial
from typing import Any

from torch import Tensor

from vllm_rocm.layers.attention import SelfAttention
from vllm_rocm.layers.classic_block import ClassicBlock
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.mlp import PlainMLP
from vllm_rocm.layers.norm import LayerNorm
from vllm_rocm.layers.step_input import StepInput, only
from vllm_rocm.models.family import Model
from vllm_rocm.weights.checkpoint import Checkpoint, split_qkv


class Bloom(Model):
    BASE = "transformer"
    EMBEDDING = "transformer.word_embeddings"

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        super().__init__(ctx, hf, tied)
        norm = partial(LayerNorm, ctx, eps=hf.layer_norm_epsilon)
        self.embedding_norm = norm("transformer.word_embeddings_layernorm")
        self.layers = []
        for index in range(hf.n_layer):
            name = f"transformer.h.{index}"
            attention = SelfAttention(
                ctx,
                f"{name}.self_attention",
                heads=hf.n_head,
                out_name="dense",
                qkv_bias=True,
                out_bias=True,
                rotation=None,
                alibi=True,
            )
            up, down = f"{name}.mlp.dense_h_to_4h", f"{name}.mlp.dense_4h_to_h"
            block = ClassicBlock(
                norm(f"{name}.input_layernorm"),
                attention,
                norm(f"{name}.post_attention_layernorm"),
                PlainMLP(ctx, up, down, 4 * hf.hidden_size, "gelu_new"),
                "before" if hf.apply_residual_connection_post_layernorm else "branch",
            )
            self.layers.append(block)
        self.norm = norm("transformer.ln_f")

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        split_qkv(checkpoint, "query_key_value", groups=hf.n_head)

    def forward(self, step: StepInput) -> Tensor:
        x = self.embedding_norm(self.embedding.embed(step.token_ids))
        for layer in self.layers:
            x = layer(x, step)
        return self.norm(only(step.wanted, x))
