"""A linear layer, or a rank's share of its outputs or of its inputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.arguments import FoldedNorm
from vllm_rocm.kernels.encodings.base import Matrix, widened
from vllm_rocm.kernels.encodings.plain import Plain
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.ops.add_adapters import AddAdapters
from vllm_rocm.ops.common.probe import Kernel
from vllm_rocm.ops.folded_linear import FoldedLinear
from vllm_rocm.ops.gemms import gemm_for
from vllm_rocm.ops.linear import PlainLinear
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
        dtype, first = ctx.shape.dtype, parts[0]
        self._adapt = None if always_plain or ctx.in_draft_head else _adapting(ctx, parts)
        stored = None if always_plain else ctx.encoding_of(first.name)
        self._order, self._group = None, ctx.group if first.columns else Group()
        if stored and not first.sorts and (order := ctx.order_of(first.name)) is not None:
            self._order = torch.from_numpy(order[first.index[1]]).to(ctx.device)
            parts = tuple(replace(part, sorts=True) for part in parts)
        self.weight = ctx.matrix(parts, stored or ctx.plain)
        encoding, (n, k) = self.weight.encoding, self.weight.value.shape
        self._gemm = ctx.kernel(gemm := gemm_for(encoding, (n, k)))
        # Its operation, if that is all that it does to its input.
        is_bare = (
            isinstance(gemm, PlainLinear) and self._order is None and not (bias or self._adapt)
        )
        self.bare_gemm = cast(PlainLinear, gemm) if is_bare else None
        if not ctx.kernels.is_wrapped:  # a wrapper runs references, which cannot read it packed
            self.weight.pack = gemm.packer(ctx.kernels.choices.of(gemm).values())
        # Whoever makes the input should give it this form, which saves a launch.
        # An adapter reads the input too, and needs it plain.
        form = self._form = encoding.input_form
        self.input_form = None if self._adapt else form
        self._quantize = ctx.kernel(Quantize(dtype, k, form)) if form else None
        folded = FoldedLinear(dtype, (n, k), encoding)
        takes_norm = after_rms_norm and self._order is None and not self._adapt
        can_fold = takes_norm or folded.pays_without_a_norm
        self._folded = ctx.optional_kernel(folded) if can_fold else None
        self._folded_alone = self._folded if folded.pays_without_a_norm else None
        self.folds_norm = self._folded is not None and not self._adapt  # for one token
        loaded = ctx.bias(parts) if bias else None
        has_first_inputs = parts[0].index[1].start == 0  # the sum over ranks must hold it once
        self.bias = loaded if has_first_inputs else None

    def __call__(self, x: Input, *, with_silu_gate: bool = False) -> Tensor:
        """Only an `Unnormalized` input can have the gate applied."""
        weight, bias, given = self.weight.value, self.bias, x
        if self._order is not None:  # a rank's groups have inputs from all ranks
            x = self._group.all_gather(cast(Tensor, x)).index_select(1, self._order)
        if isinstance(x, Unnormalized):
            assert self._folded is not None
            out = self._folded(x.x, weight, bias, x.norm, with_silu_gate)
        elif self._folded_alone and isinstance(x, Tensor) and len(x) == 1:
            out = self._folded_alone(x, weight, bias, None, False)
        elif self._quantize and isinstance(x, Tensor):
            out = self._gemm(self._quantize(x, self._form), weight, bias)
        else:
            out = self._gemm(x, weight, bias)
        return cast(Tensor, self._adapt(out, given) if self._adapt else out)

    def widened(self) -> Tensor:
        """The weight in float32, for a layer that has all its inputs."""
        weight = widened(self.weight.unpacked())
        return weight if self._order is None else weight[:, self._order.argsort()]


def _adapting(ctx: LayerContext, parts: Sequence[Projection]) -> Kernel | None:
    """Adds what the step's adapters make of an input to the result for it."""
    if (adapters := ctx.adapters) is None:
        return None
    dtype, first, sizes = ctx.shape.dtype, parts[0], tuple(part.size[0] for part in parts)
    held, inputs = (adapters.places, adapters.rank), first.size[1]
    down, up = (
        cast(Tensor, ctx.weights.allocate(Plain(dtype), *shape).value)
        for shape in ((len(parts), *held, inputs), (sum(sizes), *held))
    )
    stacks = adapters.declare(parts, ctx.order_of(first.name) if first.sorts else None, down, up)
    kernel = ctx.kernel(AddAdapters(dtype, inputs, sizes, *held))
    return partial(adapters.add, kernel, stacks=stacks)


class SeparateLinears(Linear):
    """For projections that no one GEMM can read."""

    input_form, folds_norm, bare_gemm = None, False, None

    def __init__(self, pieces: list[Linear]) -> None:
        self.pieces = pieces

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        biases = [piece.bias for piece in self.pieces if piece.bias is not None]
        return torch.cat(biases) if biases else None

    def __call__(self, x: Input, *, with_silu_gate: bool = False) -> Tensor:
        return torch.cat([piece(x) for piece in self.pieces], dim=1)

    def widened(self) -> Tensor:
        return torch.cat([piece.widened() for piece in self.pieces])


def fused_linear(ctx: LayerContext, *parts: Projection, bias: bool, after_rms_norm: bool) -> Linear:
    """Projections of one input, in as few GEMMs as their encodings allow."""
    runs = [[parts[0]]]
    for part in parts[1:]:
        if not ctx.fuses(runs[-1][0], part):
            runs.append([])
        runs[-1].append(part)
    if len(runs) == 1:
        return Linear(ctx, *parts, bias=bias, after_rms_norm=after_rms_norm)
    return SeparateLinears([Linear(ctx, *run, bias=bias) for run in runs])
