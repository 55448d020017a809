"""A rank's experts, as two stacks of weights and the kernel that runs them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.kernels.arguments import ExpertParams, Gate, Routes
from vllm_rocm.kernels.encodings.base import Encoding
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.logger import warn_once
from vllm_rocm.ops.experts import Experts
from vllm_rocm.weights.projection import Projection

Expert = tuple[Projection, Projection, Projection]  # gate, up and down


class StackedExperts:
    def __init__(
        self,
        ctx: LayerContext,
        experts: Sequence[Expert],
        held: slice,
        top_k: int,
        gate: Gate,
        *,
        bias: bool = False,
    ) -> None:
        """All ranks pass all `experts`, so that they choose the same encodings."""
        first, second = _encodings(ctx, experts)
        gate_ups = [list(each[:2]) for each in experts[held]]
        downs, order = [each[2:] for each in experts[held]], None
        if first and any(ctx.order_of(each[0].name) is not None for each in experts):
            order = _input_orders(ctx, [each[0] for each in gate_ups])
            gate_ups = [[replace(part, sorts=True) for part in each] for each in gate_ups]
        self.gate_up, self.down = (
            ctx.stack(matrices, replace(encoding or ctx.plain, padded=ctx.pads_experts))
            for matrices, encoding in ((gate_ups, first), (downs, second))
        )
        gate_up_bias, down_bias = (ctx.biases(each) if bias else None for each in (gate_ups, downs))
        self._params = ExpertParams(gate, gate_up_bias, down_bias, order)
        if bias and downs[0][0].index[1].start:  # the sum over ranks must hold it once
            ctx.weights.after_loading.append(self._drop_down_bias)
        held_count, hidden, inner = self.down.value.shape
        sizes = (ctx.shape.dtype, len(experts), top_k, held_count, hidden, inner)
        encodings = (self.gate_up.encoding, self.down.encoding)
        self._kernel = ctx.kernel(Experts(*sizes, *encodings, gate, bias, order is not None))

    def _drop_down_bias(self) -> None:
        """Zeros, so that every rank runs the kernel that was checked."""
        assert self._params.down_bias is not None
        self._params.down_bias.zero_()

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        weights, form = (self.gate_up.value, self.down.value), self.down.encoding.input_form
        return cast(Tensor, self._kernel(x, routes, *weights, form, self._params))


def _encodings(ctx: LayerContext, experts: Sequence[Expert]) -> list[Encoding | None]:
    """Of the two stacks. One whose matrices differ in theirs is plain."""
    stacks = [part for each in experts for part in each[:2]], [each[2] for each in experts]
    found = [{ctx.encoding_of(part.name) for part in parts} for parts in stacks]
    is_alike = [all(ctx.fuses(gate, up) for gate, up, _ in experts), True]
    shared = [
        next(iter(each)) if len(each) == 1 and alike else None
        for each, alike in zip(found, is_alike, strict=True)
    ]
    if len({encoding and encoding.input_form for encoding in shared}) > 1:
        shared = [None if encoding and encoding.input_form else encoding for encoding in shared]
    for parts, each, encoding in zip(stacks, found, shared, strict=True):
        if encoding is None and any(each):
            warn_once(
                f"{parts[0].name} and the experts beside it are not all quantized alike, so they "
                f"are held in {ctx.shape.dtype}"
            )
    return shared


def _input_orders(ctx: LayerContext, gates: Sequence[Projection]) -> Tensor:
    orders = (ctx.order_of(gate.name) for gate in gates)
    rows = [np.arange(gates[0].inputs) if order is None else order for order in orders]
    return torch.from_numpy(np.stack(rows)).to(ctx.device, torch.int32)
