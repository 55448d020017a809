"""The gated delta rule in plain torch, a token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm.kernels.states import (
    UNIT_EPS,
    DeltaGates,
    DeltaParams,
    DeltaShape,
    Piece,
    StateBatch,
)
from vllm_rocm.ops.rms_norm import normalize


class LayerState:
    """A copy of one layer's rows in a state."""

    def __init__(self, batch: StateBatch, row: int, shape: DeltaShape, first_row: int) -> None:
        self._batch, self._first_row = batch, first_row
        self.rows = batch.cells[batch.index(row, first_row, shape.need.rows)]
        matrices, rings, notes = self.rows.split(shape.rows)
        width, heads = shape.need.width, shape.value_heads
        self.matrices = matrices.view(heads, -1, width)[..., : shape.value_size]
        kinds = notes.view(heads, len(notes) // (3 * heads), 3, width).unbind(2)
        sizes = shape.decays, shape.key_size, shape.value_size
        self.notes = [each[..., :size] for each, size in zip(kinds, sizes, strict=True)]
        of_keys, of_values = rings.view(-1, shape.ring, width).split([2 * shape.key_heads, heads])
        self.rings = of_keys[..., : shape.key_size], of_values[..., : shape.value_size]

    def inputs_at(self, positions: Tensor) -> Tensor:
        at = positions % self.rings[0].shape[1]
        inputs = torch.cat([each[:, at].transpose(0, 1).flatten(1) for each in self.rings], dim=1)
        return inputs.masked_fill_(positions[:, None] < 0, 0)

    def remember(self, position: int, inputs: Tensor) -> None:
        sizes = [each[:, 0].numel() for each in self.rings]
        for ring, part in zip(self.rings, inputs.split(sizes), strict=True):
            ring[:, position % ring.shape[1]] = part.view(len(ring), -1)

    def write(self, row: int) -> None:
        self._batch.cells[self._batch.index(row, self._first_row, len(self.rows))] = self.rows


def walk(
    x: Tensor,
    gates: DeltaGates,
    batch: StateBatch,
    params: DeltaParams,
    out: Tensor,
    pieces: list[Piece],
    *,
    drafting: bool = False,
) -> None:
    """Through the tokens of one sequence. If it is `drafting`, its matrices stay as they are."""
    shape, tokens, row = params.shape, slice(pieces[0].first, pieces[-1].end), pieces[-1].target
    state, start = LayerState(batch, row, shape, params.first_row), int(batch.positions[row])
    inputs, strengths, time_steps, gate = (each[tokens].float() for each in (x, *gates))
    before = state.inputs_at(torch.arange(start - shape.taps + 1, start, device=x.device))
    windows = torch.cat([before, inputs]).unfold(0, shape.taps, 1)
    query, key, value = functional.silu((windows * params.filters.T).sum(2)).split(
        shape.sizes[:3], 1
    )
    query, key = _unit(query, shape) * shape.key_size**-0.5, _unit(key, shape)
    value = value.unflatten(1, (shape.value_heads, -1))
    decays = _decays(time_steps, params)
    strengths = strengths.sigmoid()
    results = torch.empty_like(value)
    matrices = state.matrices.clone() if drafting else state.matrices
    if not start:
        matrices.zero_()
    for piece in pieces:
        for at in range(piece.first - tokens.start, piece.end - tokens.start):
            recalled = ((key[at] * decays[at])[:, None] @ matrices)[:, 0]
            correction = (value[at] - recalled) * strengths[at, :, None]
            update(matrices, decays[at], key[at], correction)
            results[at] = (query[at, :, None] @ matrices)[:, 0]
            if drafting or at > piece.end - tokens.start - shape.taps:
                state.remember(start + at, inputs[at])
            if drafting:
                for notes, note in zip(state.notes, (decays[at], key[at], correction), strict=True):
                    notes[:, at] = note
        state.write(piece.target)
    normalized = normalize(results, params.norm_weight.float(), params.eps)
    gate = gate.sigmoid() if shape.by_channel else functional.silu(gate)
    out[tokens] = normalized.flatten(1) * gate


def update(matrices: Tensor, decays: Tensor, keys: Tensor, corrections: Tensor) -> None:
    matrices.mul_(decays[:, :, None]).addcmul_(keys[:, :, None], corrections[:, None])


def _decays(time_steps: Tensor, params: DeltaParams) -> Tensor:
    """[tokens, value heads, decays]"""
    steps = (time_steps + params.time_biases).unflatten(1, (params.shape.value_heads, -1))
    rates, least = params.log_rates.exp()[:, None], params.shape.least_log_decay
    logs = least * (rates * steps).sigmoid() if least else -rates * functional.softplus(steps)
    return logs.exp()


def _unit(x: Tensor, shape: DeltaShape) -> Tensor:
    """[tokens, value heads, size], of length 1. Neighbouring value heads share a key head."""
    x = x.unflatten(1, (shape.key_heads, -1))
    x = x * (x.square().sum(2, keepdim=True) + UNIT_EPS).rsqrt()
    return x.repeat_interleave(shape.value_heads // shape.key_heads, dim=1)
