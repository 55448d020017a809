"""Mistral: Llama with a sliding window."""

from typing import Any

from vllm_rocm.models.llama import Llama


def window_of(hf: Any, layer: int) -> int | None:
    # transformers reads a Mistral with layer_types as a Ministral. Others ignore a stray key.
    heeds = hf.model_type == "mistral" or hasattr(type(hf), "layer_types")
    kinds = getattr(hf, "layer_types", None) if heeds else None
    return hf.sliding_window if not kinds or kinds[layer] == "sliding_attention" else None


class Mistral(Llama):
    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        return {"window": window_of(hf, layer)}
