"""An LLM inference engine for AMD GPUs with vLLM's API.

The engine loads on first use, because setup.py imports the kernels' builder from this package
before its dependencies are installed.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vllm_rocm.engine_args import AsyncEngineArgs, EngineArgs
from vllm_rocm.inputs import PromptType, TextPrompt, TokensPrompt
from vllm_rocm.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from vllm_rocm.pooling_params import PoolingParams
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.version import __version__

if TYPE_CHECKING:
    from vllm_rocm.engine.async_llm_engine import AsyncLLMEngine
    from vllm_rocm.engine.llm_engine import LLMEngine
    from vllm_rocm.entrypoints.llm import LLM

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LLMEngine",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
_LAZY = {
    "AsyncLLMEngine": "vllm_rocm.engine.async_llm_engine",
    "LLM": "vllm_rocm.entrypoints.llm",
    "LLMEngine": "vllm_rocm.engine.llm_engine",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'vllm_rocm' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
