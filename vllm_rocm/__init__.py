"""An LLM inference engine for AMD GPUs with vLLM's API. Importing it does not import torch."""

from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.llm import LLM
from vllm_rocm.entrypoints.llm_engine import LLMEngine
from vllm_rocm.inputs import PromptType, TextPrompt, TokensPrompt
from vllm_rocm.outputs import CompletionOutput, RequestOutput
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.version import __version__

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineArgs",
    "LLMEngine",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
