"""GPT-2."""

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


class GPT2(Model):
    BASE = "transformer"
    EMBEDDING = "transformer.wte"
    SPARE = r"\.attn\.bias$"  # the causal mask
    LEARNS_POSITIONS = True

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        super().__init__(ctx, hf, tied)
        norm = partial(LayerNorm, ctx, eps=hf.layer_norm_epsilon)
        inner = hf.n_inner or 4 * hf.n_embd
        self.positions = ctx.replicated("transformer.wpe.weight", hf.n_positions, hf.n_embd)
        self.layers = []
        for index in range(hf.n_layer):
            name = f"transformer.h.{index}"
            scale = (hf.n_embd // hf.n_head) ** -0.5 if hf.scale_attn_weights else 1.0
            attention = SelfAttention(
                ctx,
                f"{name}.attn",
                heads=hf.n_head,
                out_name="c_proj",
                qkv_bias=True,
                out_bias=True,
                scale=scale / (index + 1) if hf.scale_attn_by_inverse_layer_idx else scale,
                rotation=None,
            )
            up, down = f"{name}.mlp.c_fc", f"{name}.mlp.c_proj"
            mlp = PlainMLP(ctx, up, down, inner, hf.activation_function)
            self.layers.append(
                ClassicBlock(norm(f"{name}.ln_1"), attention, norm(f"{name}.ln_2"), mlp)
            )
        self.norm = norm("transformer.ln_f")

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        for name in checkpoint.matching(r"\.c_(attn|proj|fc)\.weight$"):  # [inputs, outputs]
            checkpoint.transpose(name)
        split_qkv(checkpoint, "c_attn", groups=1)

    def forward(self, step: StepInput) -> Tensor:
        x = self.embedding.embed(step.token_ids).add_(self.positions[step.positions])
        for layer in self.layers:
            x = layer(x, step)
        return self.norm(only(step.wanted, x))
