"""vLLM's import path for EngineArgs."""

from vllm_rocm.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
