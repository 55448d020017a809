"""The weights of GEMMs: several projections as one matrix, in the model's type or in FP8."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vllm_rocm.kernels.fp8 import BLOCK, Matrix, Scaled, dtype_of
from vllm_rocm.layers.context import LayerContext, SplitError, Weight
from vllm_rocm.logger import warn_once


@dataclass(frozen=True)
class Projection:
    """A matrix of the checkpoint, and this rank's share of it."""

    name: str
    outputs: int
    inputs: int
    rows: slice | None = None  # None: all
    columns: slice | None = None

    @property
    def index(self) -> tuple[slice, slice]:
        return self.rows or slice(0, self.outputs), self.columns or slice(0, self.inputs)

    @property
    def size(self) -> tuple[int, int]:
        rows, columns = self.index
        return rows.stop - rows.start, columns.stop - columns.start


def row_ranges(parts: Sequence[Projection]) -> list[slice]:
    ends = itertools.accumulate((part.size[0] for part in parts), initial=0)
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def all_fp8(ctx: LayerContext, parts: Sequence[Projection]) -> bool:
    wide = [part.name for part in parts if not ctx.is_fp8(part.name)]
    if 0 < len(wide) < len(parts):
        warn_once(f"{wide[0]} is not FP8, so those that are fused with it are widened too")
    return not wide


def stack_of(
    ctx: LayerContext, matrices: Sequence[Sequence[Projection]], *, fp8: bool, padded: bool
) -> Matrix:
    """[matrices, outputs, inputs]. The projections of a matrix lie one under the other."""
    parts, ranges = matrices[0], row_ranges(matrices[0])
    shape = (len(matrices), ranges[-1].stop, parts[0].size[1])
    stack = _empty_fp8(ctx, shape, parts, padded) if fp8 else ctx.empty(*shape, padded=padded)
    for index, projections in enumerate(matrices):
        for part, rows in zip(projections, ranges, strict=True):
            target = _rows_of(stack[index], rows)
            ctx.weights[f"{part.name}.weight"] = Weight(
                target, (part.outputs, part.inputs), part.index
            )
    return stack


def for_computing(ctx: LayerContext, weight: Matrix) -> Matrix:
    """A loaded weight, widened if this device wants that."""
    if isinstance(weight, Scaled) and ctx.use.widens_on_load:
        return weight.widened().to(weight.dtype)
    return weight


def _empty_fp8(
    ctx: LayerContext, shape: tuple[int, int, int], parts: Sequence[Projection], padded: bool
) -> Scaled:
    fp8, (count, n, k) = ctx.use.shape.fp8, shape
    assert fp8 is not None
    if fp8.blockwise and k != parts[0].inputs and k % BLOCK:
        raise SplitError(
            f"The {parts[0].inputs} inputs of {parts[0].name} cannot be split over "
            f"{ctx.group.size} ranks: that would cut through FP8 blocks of {BLOCK}"
        )
    # Where a projection begins inside a block, on any rank, each row gets a copy of its scale.
    shares = (part.size[0] for part in parts if part.size[0] != part.outputs)
    starts = (*shares, *(rows.start for rows in row_ranges(parts)))
    block_rows = BLOCK if fp8.blockwise and not any(start % BLOCK for start in starts) else 1
    groups = -(-k // BLOCK) if fp8.blockwise else 1
    return Scaled(
        ctx.empty(*shape, dtype=dtype_of(fp8), padded=padded),
        ctx.empty(count, -(-n // block_rows), groups, dtype=torch.float32),
        ctx.dtype,
    )


def _rows_of(matrix: Matrix, rows: slice) -> Matrix:
    if not isinstance(matrix, Scaled):
        return matrix[rows]
    scales = matrix.scales[rows.start // matrix.block_rows : -(-rows.stop // matrix.block_rows)]
    return Scaled(matrix.values[rows], scales, matrix.dtype)
