"""vLLM's import path for EngineArgs."""

from vllm_rocm.engine_args import EngineArgs

__all__ = ["EngineArgs"]
