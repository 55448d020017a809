"""The FP8 GEMM of the vendor's library, through torch."""

import torch
from torch import Tensor

from vllm_rocm.kernels.encodings.fp8 import Scaled


def fp8_linear(x: Scaled, weight: Scaled, bias: Tensor | None) -> Tensor:
    # The library wants whole runs of rows, which `empty_activations` has made room for.
    (tokens, size), rows = x.shape, x.scales.stride(1)
    values = x.values.as_strided((rows, size), (size, 1))
    scales = x.scales.as_strided((rows, x.scales.shape[1]), (1, rows if x.blockwise else 1))
    out = torch._scaled_mm(values, weight.values.T, scales, weight.scales.T, out_dtype=x.dtype)  # noqa: SLF001
    return out[:tokens] if bias is None else out[:tokens].add_(bias)
