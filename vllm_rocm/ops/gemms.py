"""Which GEMM reads each encoding."""

from vllm_rocm.kernels.encodings.base import Encoding
from vllm_rocm.kernels.encodings.fp8 import Fp8
from vllm_rocm.kernels.encodings.packed import Grouped
from vllm_rocm.kernels.encodings.plain import Plain
from vllm_rocm.ops.common.gemm import Gemm
from vllm_rocm.ops.fp8_linear import Fp8Linear
from vllm_rocm.ops.linear import PlainLinear
from vllm_rocm.ops.packed_linear import PackedLinear

_GEMMS: dict[type[Encoding], type[Gemm]] = {
    Plain: PlainLinear,
    Fp8: Fp8Linear,
    Grouped: PackedLinear,
}


def gemm_for(encoding: Encoding, weight: tuple[int, int]) -> Gemm:
    """An encoding that is not listed runs on the reference."""
    kinds = (gemm for kind, gemm in _GEMMS.items() if isinstance(encoding, kind))
    return next(kinds, Gemm)(encoding.dtype, weight, encoding)
