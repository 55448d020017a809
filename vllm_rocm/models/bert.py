"""BERT and RoBERTa: encoders, in which every token sees its whole prompt."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.layers.attention import SelfAttention
from vllm_rocm.layers.classic_block import ClassicBlock
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.mlp import PlainMLP
from vllm_rocm.layers.norm import LayerNorm
from vllm_rocm.layers.step_input import StepInput, only
from vllm_rocm.models.family import Model
from vllm_rocm.pooling import Dense
from vllm_rocm.weights.checkpoint import Checkpoint


class Bert(Model):
    BASE, EMBEDDING = "bert", "bert.embeddings.word_embeddings"
    SPARE = r"^(cls|lm_head|classifier)\.|\.pooler\.|\.token_type_ids$"
    LEARNS_POSITIONS = IS_ENCODER = True
    CLASSIFIER = ("bert.pooler.dense", "classifier")

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        super().__init__(ctx, hf, tied)
        norm, tables = partial(LayerNorm, ctx, eps=hf.layer_norm_eps), f"{self.BASE}.embeddings"
        self.positions, self.types = (
            ctx.replicated(f"{tables}.{kind}_embeddings.weight", rows, hf.hidden_size)
            for kind, rows in (
                ("position", hf.max_position_embeddings),
                ("token_type", hf.type_vocab_size),
            )
        )
        self.norm = last_norm = norm(f"{tables}.LayerNorm")
        self.layers, self.pad = [], hf.pad_token_id
        for index in range(hf.num_hidden_layers):
            name = f"{self.BASE}.encoder.layer.{index}"
            attention = SelfAttention(
                ctx,
                f"{name}.attention",
                heads=hf.num_attention_heads,
                out_name="output.dense",
                qkv_bias=True,
                out_bias=True,
                rotation=None,
                two_way=True,
            )
            attention.input_norm, last_norm = last_norm, norm(f"{name}.output.LayerNorm")
            up, down = f"{name}.intermediate.dense", f"{name}.output.dense"
            mlp = PlainMLP(ctx, up, down, hf.intermediate_size, hf.hidden_act)
            first_norm = norm(f"{name}.attention.output.LayerNorm")
            self.layers.append(ClassicBlock(first_norm, attention, last_norm, mlp, "after"))

    @staticmethod
    def check(hf: Any) -> None:
        positions = getattr(hf, "position_embedding_type", None) or "absolute"
        checks.one_of("position_embedding_type", positions, ("absolute",))
        checks.one_of("is_decoder", hf.is_decoder, (False,))
        checks.integer("type_vocab_size", hf.type_vocab_size, 1)

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        checkpoint.rename(r"\.self\.([qkv])(uery|ey|alue)\.", r".\1_proj.")
        checkpoint.rename(r"LayerNorm\.gamma$", "LayerNorm.weight")
        checkpoint.rename(r"LayerNorm\.beta$", "LayerNorm.bias")

    @classmethod
    def classifier(cls, hf: Any, width: int) -> tuple[Dense, ...]:
        first, second = cls.CLASSIFIER
        return Dense(first, width, width, "tanh"), Dense(second, width, hf.num_labels)

    def position_rows(self, ids: Tensor, positions: Tensor) -> Tensor:
        return positions

    def forward(self, step: StepInput) -> Tensor:
        """A token's type comes within its id, as a multiple of the vocabulary's size."""
        types, ids = step.token_ids // self.vocab_size, step.token_ids % self.vocab_size
        x = self.embedding.embed(ids).add_(self.types[types])
        x = self.norm(x.add_(self.positions[self.position_rows(ids, step.positions)]))
        ahead = (step.rotary_lens - 1 - step.positions).int()  # those lengths are the prompts'
        for cache in step.layers:
            cache.batch.ahead = ahead
        for layer in self.layers:
            x = layer(x, step)
        return only(step.wanted, x)


class Roberta(Bert):
    BASE, EMBEDDING = "roberta", "roberta.embeddings.word_embeddings"
    CLASSIFIER = ("classifier.dense", "classifier.out_proj")

    @staticmethod
    def check(hf: Any) -> None:
        Bert.check(hf)
        checks.integer("pad_token_id", hf.pad_token_id, 0, hf.max_position_embeddings - 2)

    @staticmethod
    def unused_positions(hf: Any) -> int:
        return int(hf.pad_token_id) + 1

    def position_rows(self, ids: Tensor, positions: Tensor) -> Tensor:
        """They count on from the id of padding, and pass over any padding within a prompt."""
        counts = (ids != self.pad).long()
        so_far, firsts = counts.cumsum(0), torch.arange(len(ids), device=ids.device) - positions
        rows: Tensor = (so_far - (so_far - counts)[firsts]) * counts + self.pad
        return rows
