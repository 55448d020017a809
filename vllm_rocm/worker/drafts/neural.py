"""Drafts from a smaller model, or from a head on the model's own hidden states."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.config import SchedulerConfig
from vllm_rocm.kernels.transfer import upload
from vllm_rocm.layers.step_input import StepInput
from vllm_rocm.models.family import Model
from vllm_rocm.worker.drafts.proposer import Proposer
from vllm_rocm.worker.graph_check import replays_are_right
from vllm_rocm.worker.graphs import StepGraphs, graph_sizes
from vllm_rocm.worker.kv_cache import KVCache, LayerView
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Ints, Rows, StepLayout, TargetParts


class _NeuralProposer(Proposer):
    """It runs on every step's rows too, so its cache covers whatever the model's does."""

    AHEAD = 0  # at a position it reads the token so far ahead

    def __init__(
        self,
        model: Model,
        tables: SlotTables,
        cache: KVCache,
        layers: Sequence[LayerView],
        target_parts: TargetParts,
        vocab_size: int,
    ) -> None:
        """`layers` are those of `model` in the cache. `vocab_size` is the verifying model's."""
        self._cache, self._layers, self._device = cache, layers, tables.tokens.device
        self._model, self._sample, self._tables = model, model.sample, tables
        self._target_parts, self._vocab_size = target_parts, vocab_size

    @abstractmethod
    def _forward(self, step: StepInput) -> Tensor: ...

    @abstractmethod
    def _state_for(self, index: int, rows: Rows, slots: Tensor, before: Tensor | None) -> Tensor:
        """The hidden state whose logits give that draft. `before` gave the one before it."""

    def propose(self, slots: Ints, max_lens: Ints) -> Tensor:
        tables, slot, state, drafts = self._tables, upload(slots, self._device), None, []
        ones, position = np.ones_like(slots), tables.computed[slot]
        for index in range(tables.num_drafts):
            offset, position = index - self.AHEAD, position + 1
            rows = Rows(slots, ones, max_lens + offset, slots, ones * offset)
            state = self._state_for(index, rows, slot, state)
            # With the noise that the model's own sample will have, so like logits agree.
            logits = self._model.logits(state)[:, : self._vocab_size]
            drafts.append(self._sample(logits, tables.settings, slot, position).clamp_(min=0))
            tables.tokens[slot, position] = drafts[-1]
        return torch.stack(drafts, dim=1)

    def capture_graphs(self, limits: SchedulerConfig) -> bool:
        sizes, spare = graph_sizes(limits, sharing=False), self._tables.spare_slot
        layouts = [
            StepLayout.of(Rows.padding([1] * size, spare), self._target_parts) for size in sizes
        ]
        self.graphs = StepGraphs(self._run_layout, layouts, self._device)
        return replays_are_right(
            self.graphs,
            self._run_layout,
            self._tables,
            self._cache,
            self._target_parts,
            self._vocab_size,
        )

    def _run(self, rows: Rows) -> Tensor:
        count = len(rows.slots)
        decodes = self.graphs and rows.num_decodes == count
        if self.graphs and decodes and (size := self.graphs.size_for(count, sharing=False)):
            padded = rows.padded_to(size, self._tables.spare_slot)
            return self.graphs.replay(StepLayout.of(padded, self._target_parts))[:count]
        layout = StepLayout.of(rows, self._target_parts)
        return self._run_layout(layout, upload(layout.values, self._device))

    def _run_layout(self, layout: StepLayout, values: Tensor) -> Tensor:
        arguments = values, self._model.locate, self._tables, self._layers
        step, *_ = layout.advance(*arguments, ahead=self.AHEAD)
        return self._forward(step)


class DraftModelProposer(_NeuralProposer):
    def _forward(self, step: StepInput) -> Tensor:
        step.token_ids.clamp_(max=self._model.vocab_size - 1)
        return self._model.forward(step)

    def _state_for(self, index: int, rows: Rows, slots: Tensor, before: Tensor | None) -> Tensor:
        return self._run(rows)

    def observe(self, rows: Rows, hidden: Tensor, accepted: Tensor | None) -> None:
        self._run(rows)


class HeadProposer(_NeuralProposer):
    """Multi-token prediction: a hidden state and the next token give the token after that."""

    AHEAD = 1

    def allocate(self, limits: SchedulerConfig, hidden_size: int, dtype: torch.dtype) -> None:
        rows = (limits.max_num_batched_tokens, limits.max_num_seqs + 1)
        # The first is where graphs read their input. The second has each slot's latest output.
        self._inputs, self._latest = (
            torch.zeros(count, hidden_size, dtype=dtype, device=self._device) for count in rows
        )

    def _forward(self, step: StepInput) -> Tensor:
        return self._model.draft(step, self._inputs[: len(step.token_ids)])

    def _state_for(self, index: int, rows: Rows, slots: Tensor, before: Tensor | None) -> Tensor:
        if before is None:
            return self._latest[slots]
        self._inputs[: len(before)] = before
        return self._run(rows)

    def observe(self, rows: Rows, hidden: Tensor, accepted: Tensor | None) -> None:
        ends = np.cumsum(rows.num_new)
        self._inputs[: ends[-1]] = hidden[: ends[-1]]
        firsts = rows.offsets == 0
        slots, kept = upload(np.stack([rows.slots[firsts], ends[firsts] - 1]), self._device)
        if accepted is not None:
            kept[: len(accepted)] += accepted
        self._latest[slots] = self._run(rows)[kept]
