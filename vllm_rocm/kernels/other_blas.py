"""A GEMM through the library that torch does not prefer: rocBLAS or hipBLASLt.

torch calls them cuBLAS and cuBLASLt on ROCm too. Its preference belongs to the whole process, so it
is changed only while one GEMM is queued. A graph keeps the kernel that it captured.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.backends.cuda import preferred_blas_library
from torch.nn import functional

_LOCK = threading.Lock()  # or two engines could each restore what the other had set


@contextmanager
def _preferring(library: Any) -> Iterator[Any]:
    """Yields the preference that it found."""
    with _LOCK:
        found = preferred_blas_library()
        preferred_blas_library(library)
        try:
            yield found
        finally:
            preferred_blas_library(found)


def is_chosen_by_user() -> bool:
    """torch does not tell a choice of its default from no choice."""
    with _preferring("default") as found:
        return bool(preferred_blas_library() != found)


def name() -> str:
    with _LOCK:
        found = preferred_blas_library()
    return "cublas" if found == type(found).Cublaslt else "cublaslt"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, library: str) -> Tensor:
    with _preferring(library):
        return functional.linear(x, weight, bias)
