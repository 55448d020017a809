"""What the operations of the gated delta rule share. Probes spread states over the whole pool."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.states import DeltaGates, DeltaParams, DeltaShape, StateBatch, as_cells
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Inputs, Kernel
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import TRITON, RowRange
from vllm_rocm.ops.common.torch_delta import LayerState

_MOST_DIMS, _MOST_TAPS = 128, 16
_USUAL_LANE_BYTES = 2**16


class DeltaCase(NamedTuple):
    """A kernel's arguments."""

    x: Tensor
    gates: DeltaGates
    batch: StateBatch
    params: DeltaParams
    out: Tensor

    def state(self, row: int) -> LayerState:
        return LayerState(self.batch, row, self.params.shape, self.params.first_row)

    def outputs(self, kernel: Kernel, lengths: dict[int, int]) -> list[Tensor]:
        """With what a next step would read of these rows of the table, at their new lengths."""
        kernel(*self)
        states, taps = [self.state(row) for row in lengths], self.params.shape.taps
        ends = (torch.arange(end + 1 - taps, end, device=self.x.device) for end in lengths.values())
        matrices = torch.cat([each.matrices.flatten(1) for each in states])
        return [self.out, matrices, torch.cat(list(map(LayerState.inputs_at, states, ends)))]


@dataclass(frozen=True)
class DeltaOperation(Operation):
    shape: DeltaShape

    REFERENCE_WAITS = True

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        fits = self.shape.need.width <= _MOST_DIMS and self.shape.taps <= _MOST_TAPS
        return [Rival(TRITON, fits and setup.runs_triton(self.dtype), self.flag(setup))]

    def flag(self, setup: Setup) -> bool | None:
        return setup.env.triton_delta_step

    def warps(self, setup: Setup) -> int:
        """For a program that holds a whole matrix. Fewer spill, or leave CDNA one wave."""
        if setup.device.platform != "rocm":
            return 4
        return (
            16
            if setup.device.wave_width == 32
            else 8
            if self.shape.drafts or self.shape.by_channel
            else 4
        )

    @property
    def reference_warning(self) -> str:
        return "Recurrent layers run in plain torch, a token at a time, which is very slow"

    def moved_bytes(self, sequences: int) -> int:
        """Their matrices, read and written."""
        return 2 * 4 * sequences * self.shape.rows[0] * self.shape.value_size

    def case(
        self,
        inputs: Inputs,
        positions: Sequence[int],
        offsets: Sequence[int] = (),
        prompt_tokens: Sequence[int] = (),
        snapshots: Sequence[tuple[int, int]] = (),
        *,
        layers: int = 1,
        spread: bool = False,
    ) -> DeltaCase:
        """Of the last layer. `spread`: over a lane like the real ones, which may fill the GPU."""
        shape, device, need = self.shape, inputs.device, self.shape.need
        lane_bytes, count = inputs.lane_bytes or _USUAL_LANE_BYTES, len(positions) + len(snapshots)
        used = -(-layers * need.rows // need.per_cell(lane_bytes))
        total = max(count * used, 2 * inputs.cache_blocks if spread else 0)
        cells = as_cells(
            torch.empty(total, lane_bytes // 2, dtype=torch.uint8, device=device), need
        )
        ints = partial(torch.tensor, dtype=torch.int32, device=device)
        owners = [row - offset for row, offset in enumerate(offsets)] + [
            *range(len(offsets), count)
        ]
        order = ints(owners)[:, None] + ints(range(used)) * count
        table = total - 1 - order * (total // (count * used))
        batch = StateBatch(cells, table, ints(positions), ints(offsets), prompt_tokens, snapshots)
        rows = inputs.random(layers * need.rows, need.width, seed=7).float()
        for row, position in enumerate([*positions, *[0] * len(snapshots)]):
            scale = 1 + row / count if position else math.nan
            cells[batch.index(row, 0, len(rows))] = rows * scale
        heads, tokens = shape.value_heads, len(offsets) + sum(prompt_tokens)
        x, of_results = inputs.random(tokens, sum(shape.sizes)).tensor_split([-shape.sizes[3]], 1)
        time_steps = inputs.random(tokens, heads * shape.decays, seed=1)
        gates = DeltaGates(inputs.random(tokens, heads, seed=4), time_steps, of_results)
        filters = inputs.random(shape.taps, sum(shape.sizes[:3]), seed=2).float() / shape.taps**0.5
        log_rates = torch.linspace(-7, 0, heads, device=device)  # from a thousand tokens to one
        sizes = heads * shape.decays, shape.value_size
        biases, weight = (inputs.random(n, seed=3).float() for n in sizes)
        if shape.least_log_decay:  # there it takes a low bias to remember
            log_rates, biases = log_rates / 7, 4 * biases - 6
        params = DeltaParams(shape, len(rows) - need.rows, filters, log_rates, biases, weight, 1e-6)
        return DeltaCase(x, gates, batch, params, x.new_zeros(tokens, shape.sizes[3]))

    def scratch_copy(self, arguments: Sequence[Any]) -> list[Any]:
        x, gates, batch, params, out = arguments
        return [x, gates, replace(batch, cells=batch.cells.clone()), params, out.zero_().clone()]

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        case = DeltaCase(*arguments)
        return [case.out.view(1, -1), case.state(0).rows.view(1, -1)]
