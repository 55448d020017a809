"""The release of vLLM whose API vllm_rocm follows."""

__version__ = "0.36.0"
__version_tuple__ = (0, 36, 0)
