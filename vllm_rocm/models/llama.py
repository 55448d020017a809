"""Llama, and the decoder that the families like it share."""

from typing import Any, ClassVar

from torch import Tensor

from vllm_rocm.config import ModelConfig
from vllm_rocm.layers.attention import SelfAttention
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.mlp import GatedMLP
from vllm_rocm.layers.norm import RMSNorm
from vllm_rocm.layers.rotary import Rotary
from vllm_rocm.layers.step_input import StepInput
from vllm_rocm.layers.vocabulary import VocabularyTable


class Llama:
    EMBEDDING: ClassVar[str] = "model.embed_tokens"
    HEAD: ClassVar[str] = "lm_head"

    def __init__(self, ctx: LayerContext, config: ModelConfig, tied: bool) -> None:
        hf, shape = config.hf_config, config.shape
        hidden, eps = shape.hidden_size, hf.rms_norm_eps
        self.vocab_size = shape.vocab_size
        self.embedding = VocabularyTable(ctx, self.EMBEDDING, shape.vocab_size, hidden)
        self.rotary = Rotary(hf, shape.head_size, ctx.device)
        self.layers = []
        for index in range(shape.num_layers):
            name = f"model.layers.{index}"
            self.layers.append((
                RMSNorm(ctx, f"{name}.input_layernorm", hidden, eps),
                SelfAttention(ctx, f"{name}.self_attn", shape, **self.attention_options(hf, index)),
                RMSNorm(ctx, f"{name}.post_attention_layernorm", hidden, eps),
                GatedMLP(ctx, f"{name}.mlp", hidden, hf.intermediate_size, self.mlp_bias(hf)),
            ))  # fmt: skip
        self.norm = RMSNorm(ctx, "model.norm", hidden, eps)
        self.head = self.embedding
        if not tied:
            self.head = VocabularyTable(ctx, self.HEAD, shape.vocab_size, hidden)

    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        return {"qkv_bias": hf.attention_bias, "out_bias": hf.attention_bias}

    def mlp_bias(self, hf: Any) -> bool:
        return bool(getattr(hf, "mlp_bias", False))

    def forward(self, step: StepInput) -> Tensor:
        """The final hidden state of every token."""
        x, residual = self.embedding.embed(step.token_ids), None
        angles = self.rotary(step)
        for (first_norm, attention, second_norm, mlp), cache in zip(
            self.layers, step.caches, strict=True
        ):
            x, residual = first_norm(x, residual)
            x, residual = second_norm(attention(x, angles, step, cache), residual)
            x = mlp(x)
        return self.norm(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)
