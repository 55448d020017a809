"""`vllm-rocm report`: kernel checks and benchmarks, each in a process of its own."""
