"""Turns a plan into queued device work. Nothing here waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.kernels.interface import NO_TOKEN, Kernels
from vllm_rocm.models.family import Model
from vllm_rocm.plan import Plan, StepResult
from vllm_rocm.worker.graphs import DecodeGraphs
from vllm_rocm.worker.logit_rules import LogitRules
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Rows, StepLayout
from vllm_rocm.worker.transfer import download, upload


@dataclass(frozen=True, slots=True)
class _Forward:
    """What a forward pass leaves for the sampler, a row each. Padding rows may follow."""

    hidden: Tensor
    slots: Tensor
    seq_lens: Tensor
    token_slots: Tensor


class ModelRunner:
    def __init__(
        self, model: Model, kernels: Kernels, tables: SlotTables, kv_cache: Tensor, fill: int
    ) -> None:
        """`kv_cache` is [layers, ...], and `fill` is from `parts_to_fill`."""
        self.model, self.kv_cache = model, kv_cache
        self.graphs: DecodeGraphs[_Forward] | None = None
        self._kernels, self.tables, self._fill = kernels, tables, fill
        self._caches, self._device = kv_cache.unbind(), kv_cache.device
        self._rules = LogitRules(tables, model.vocab_size)
        self._unsampled: tuple[_Forward, Rows, list[int | None]] | None = None

    @torch.inference_mode()
    def forward(self, plan: Plan) -> None:
        self.tables.apply(plan)
        self._rules.update(plan)
        spare = self.tables.spare_slot
        columns = np.array([plan.slots, plan.num_new, plan.max_lens, plan.samples], np.int32)
        # Decodes first, and the longest of them first, so that the short ones fill the gaps.
        order = np.lexsort((-columns[2], columns[1] > 1))
        slots, num_new, max_lens, samples = columns[:, order]
        rows = Rows(slots, num_new, max_lens, np.where(samples, slots, spare))
        tickets = [plan.tickets[i] if plan.samples[i] else None for i in order.tolist()]
        size = self.graphs.size_for(len(slots)) if self.graphs and num_new[-1] == 1 else None
        if self.graphs and size:
            output = self.graphs.replay(StepLayout.of(rows.padded_to(size, spare), self._fill))
        else:
            layout = StepLayout.of(rows, self._fill)
            output = self._run(layout, upload(layout.values, self._device))
        self._unsampled = (output, rows, tickets)

    @torch.inference_mode()
    def sample(self) -> Callable[[], StepResult]:
        assert self._unsampled is not None, "sample follows forward"
        (output, rows, tickets), self._unsampled = self._unsampled, None
        count = len(tickets)
        slots, lens = output.slots[:count], output.seq_lens[:count]
        logits = self._rules.apply(self.model.logits(output.hidden[:count]), rows, slots, lens)
        tokens = self._kernels.sample(logits, self.tables.settings, slots, lens)
        self.tables.tokens[output.token_slots[:count], lens] = tokens
        wait = download(tokens)

        def result() -> StepResult:
            sampled = list(zip(tickets, wait(), strict=True))
            return StepResult(
                tokens={t: [token] for t, token in sampled if t is not None and token != NO_TOKEN},
                failed=[t for t, token in sampled if t is not None and token == NO_TOKEN],
            )

        return result

    @torch.inference_mode()
    def capture_graphs(self, sizes: list[int]) -> None:
        batches = (Rows.padding([1] * size, self.tables.spare_slot) for size in sizes)
        layouts = [StepLayout.of(rows, self._fill) for rows in batches]
        self.graphs = DecodeGraphs(self._run, layouts, self._device)

    def _run(self, layout: StepLayout, values: Tensor) -> _Forward:
        step, token_slots = layout.advance(values, self.tables, self._caches)
        hidden, batch = self.model.forward(step), step.batch
        if layout.num_tokens > layout.num_decodes:
            hidden = hidden[batch.query_starts[1:] - 1]
        return _Forward(hidden, batch.slots, batch.seq_lens, token_slots)
