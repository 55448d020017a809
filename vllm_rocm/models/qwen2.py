"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values."""

from typing import Any

from vllm_rocm.models.llama import Llama
from vllm_rocm.models.mistral import window_of


class Qwen2(Llama):
    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        return {"qkv_bias": True, "window": window_of(hf, layer)}
