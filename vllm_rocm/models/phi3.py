"""Phi-3 and Phi-4: Mistral with fused projections, which may turn only a part of each head."""

from typing import Any

from vllm_rocm.models.mistral import Mistral
from vllm_rocm.weights.checkpoint import Checkpoint, split_rows


class Phi3(Mistral):
    ROTATES_PARTLY = True

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        heads, kv_heads = hf.num_attention_heads, hf.num_key_value_heads
        split_rows(checkpoint, "qkv_proj", q_proj=heads, k_proj=kv_heads, v_proj=kv_heads)
        split_rows(checkpoint, "gate_up_proj", gate_proj=1, up_proj=1)

    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        return super().attention_options(hf, layer) | {"rotated": self.rotated}
