"""A linear layer, or a rank's share of its outputs or of its inputs."""

from typing import NamedTuple, cast

from torch import Tensor

from vllm_rocm.kernels.arguments import FoldedNorm
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.ops.folded_linear import FoldedLinear
from vllm_rocm.ops.gemms import gemm_for
from vllm_rocm.ops.quantize import Quantize
from vllm_rocm.weights.projection import Projection


class Unnormalized(NamedTuple):
    """A token whose norm is left to the GEMM."""

    x: Tensor
    norm: FoldedNorm


Input = Matrix | Unnormalized


class Linear:
    """Several projections of one input as one GEMM. With a share of the inputs, sum over ranks."""

    def __init__(
        self,
        ctx: LayerContext,
        *parts: Projection,
        bias: bool = False,
        always_plain: bool = False,
        after_rms_norm: bool = False,
    ) -> None:
        dtype = ctx.shape.dtype
        self.weight = ctx.matrix(parts, ctx.plain if always_plain else ctx.shared_encoding(parts))
        encoding, (n, k) = self.weight.encoding, self.weight.value.shape
        self._gemm = ctx.kernel(gemm := gemm_for(encoding, (n, k)))
        if not ctx.kernels.is_wrapped:  # a wrapper runs references, which cannot read it packed
            self.weight.pack = gemm.packer(ctx.kernels.choices.of(gemm).values())
        # Whoever makes the input should give it this form, which saves a launch.
        form = self.input_form = encoding.input_form
        self._quantize = ctx.kernel(Quantize(dtype, k, form)) if form else None
        folded = FoldedLinear(dtype, (n, k), encoding)
        can_fold = after_rms_norm or folded.pays_without_a_norm
        self._folded = ctx.optional_kernel(folded) if can_fold else None
        self._folded_alone = self._folded if folded.pays_without_a_norm else None
        self.folds_norm = self._folded is not None  # for one token
        loaded = ctx.bias(parts) if bias else None
        has_first_inputs = parts[0].index[1].start == 0  # the sum over ranks must hold it once
        self.bias = loaded if has_first_inputs else None

    def __call__(self, x: Input, *, with_silu_gate: bool = False) -> Tensor:
        """Only an `Unnormalized` input can have the gate applied."""
        weight, bias = self.weight.value, self.bias
        if isinstance(x, Unnormalized):
            assert self._folded is not None
            out = self._folded(x.x, weight, bias, x.norm, with_silu_gate)
        elif self._folded_alone and isinstance(x, Tensor) and len(x) == 1:
            out = self._folded_alone(x, weight, bias, None, False)
        elif self._quantize and isinstance(x, Tensor):
            out = self._gemm(self._quantize(x, self.input_form), weight, bias)
        else:
            out = self._gemm(x, weight, bias)
        return cast(Tensor, out)
