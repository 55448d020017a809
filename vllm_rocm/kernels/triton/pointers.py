"""Pointers into the tensors whose size is only settled once the kernels have been checked."""

import triton
from torch import Tensor


def of_any_size(tensor: Tensor) -> triton.TensorWrapper:
    """For AMD, Triton compiles another binary if a tensor's whole storage is under 2 GiB.

    The wrapper hides that size. So one binary is checked, is warmed up on an empty cache, and
    serves, however large the cache and the slot tables turn out.
    """
    return triton.TensorWrapper(tensor, tensor.dtype)
