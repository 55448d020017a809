"""vLLM's import path for `AsyncLLMEngine`."""

from vllm_rocm.entrypoints.async_engine import AsyncLLMEngine, EngineDeadError

__all__ = ["AsyncLLMEngine", "EngineDeadError"]
