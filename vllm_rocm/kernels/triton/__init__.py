"""Triton kernels, one source for AMD and NVIDIA. Elementwise arithmetic is all in float32."""
