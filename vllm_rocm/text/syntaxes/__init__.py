"""How each family writes thoughts and calls, under vLLM's names."""

from vllm_rocm.text.tool_calls import TOOL_PARSERS

REASONING_PARSERS = dict.fromkeys(("deepseek_r1", "qwen3"))
__all__ = ["REASONING_PARSERS", "TOOL_PARSERS"]
