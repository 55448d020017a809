"""The vllm-rocm command."""
