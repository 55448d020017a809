"""Qwen3: Llama with a norm on each query head and key head."""

from typing import Any

from vllm_rocm.models.llama import Llama
from vllm_rocm.models.mistral import window_of


class Qwen3(Llama):
    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        options = {"head_norm_eps": hf.rms_norm_eps, "window": window_of(hf, layer)}
        return super().attention_options(hf, layer) | options
