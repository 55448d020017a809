"""The families, by the architecture that config.json names."""

from typing import ClassVar, Protocol

from torch import Tensor

from vllm_rocm.config import ModelConfig
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.step_input import StepInput
from vllm_rocm.models.llama import Llama
from vllm_rocm.models.mistral import Mistral
from vllm_rocm.models.qwen2 import Qwen2
from vllm_rocm.models.qwen3 import Qwen3


class Model(Protocol):
    EMBEDDING: ClassVar[str]
    HEAD: ClassVar[str]
    vocab_size: int

    def __init__(self, ctx: LayerContext, config: ModelConfig, tied: bool) -> None: ...

    def forward(self, step: StepInput) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor: ...


FAMILIES: dict[str, type[Model]] = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
}
