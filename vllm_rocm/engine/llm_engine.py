"""vLLM's import path for LLMEngine."""

from vllm_rocm.entrypoints.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
