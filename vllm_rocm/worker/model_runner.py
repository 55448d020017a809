"""Turns a plan into queued device work. Nothing here waits for the device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.interface import Kernels
from vllm_rocm.kernels.prefix_split import PrefixGroup, PrefixSplit, split_prefixes
from vllm_rocm.models.family import Model
from vllm_rocm.plan import Plan, TokenMasks
from vllm_rocm.worker.graphs import DecodeGraphs, graph_sizes
from vllm_rocm.worker.prefix_finder import PrefixFinder
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Rows, StepLayout
from vllm_rocm.worker.step_sampler import Forward, PendingResult, StepSampler
from vllm_rocm.worker.transfer import upload

_COPY_BYTES = 2**28  # of scratch memory


class ModelRunner:
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        tables: SlotTables,
        kv_cache: Tensor,
        fill: int,
        finder: PrefixFinder | None,
        group: Group,
    ) -> None:
        """`kv_cache` is [layers, ...], and `fill` is from `parts_to_fill`."""
        self.model, self.kv_cache, self.tables = model, kv_cache, tables
        self.graphs: DecodeGraphs[Forward] | None = None
        self.steps_sharing_prefixes = 0
        self._fill, self._finder = fill, finder
        self._caches, self._device = kv_cache.unbind(), kv_cache.device
        self._sampler = StepSampler(model, kernels, tables, group)
        self._split: tuple[list[PrefixGroup], int, PrefixSplit] | None = None  # the last one made
        self._unsampled: Callable[[TokenMasks | None], PendingResult] | None = None

    @torch.inference_mode()
    def forward(self, plan: Plan) -> None:
        self.tables.apply(plan)
        if plan.block_copies:
            self._copy_blocks(plan.block_copies)
        spare = self.tables.spare_slot
        columns = np.array([plan.slots, plan.num_new, plan.max_lens, plan.samples], np.int32)
        # Decodes first, and the longest of them first, so that the short ones fill the gaps.
        order = np.lexsort((-columns[2], columns[1] > 1))
        slots, num_new, max_lens, samples = columns[:, order]
        rows = Rows(slots, num_new, max_lens, np.where(samples, slots, spare))
        decodes, groups = rows.num_decodes, None
        if self._finder is not None:
            groups = self._finder.groups(plan, slots[:decodes], max_lens[:decodes]) or None
            self.steps_sharing_prefixes += groups is not None
        size = None
        if self.graphs and decodes == len(slots):
            size = self.graphs.size_for(decodes, sharing=groups is not None)
        if self.graphs and size:
            output = self.graphs.replay(self._layout(rows.padded_to(size, spare), groups))
        else:
            output = self._run_eagerly(self._layout(rows, groups))
        self._unsampled = self._sampler.prepare(plan, rows, order.tolist(), output)

    @torch.inference_mode()
    def sample(self, masks: TokenMasks | None) -> PendingResult:
        assert self._unsampled is not None, "sample follows forward"
        sample, self._unsampled = self._unsampled, None
        return sample(masks)

    @torch.inference_mode()
    def capture_graphs(self, max_num_seqs: int) -> None:
        layouts = [
            self._padding(size, sharing=sharing)
            for sharing in ([False, True] if self._finder else [False])
            for size in graph_sizes(max_num_seqs, sharing=sharing)
        ]
        self.graphs = DecodeGraphs(self._run, layouts, self._device)

    @torch.inference_mode()
    def warm_up_sharing(self, max_num_seqs: int) -> None:
        for size in {1, max_num_seqs} if self._finder else ():
            self._run_eagerly(self._padding(size, sharing=True))

    def _padding(self, size: int, *, sharing: bool) -> StepLayout:
        return self._layout(
            Rows.padding([1] * size, self.tables.spare_slot), [] if sharing else None
        )

    def _layout(self, rows: Rows, groups: list[PrefixGroup] | None) -> StepLayout:
        if groups is None or self._finder is None:
            return StepLayout.of(rows, self._fill)
        if (
            self._split is None
            or self._split[0] is not groups
            or self._split[1] != rows.num_decodes
        ):
            slots, per_read = rows.slots[: rows.num_decodes], self._finder.rows_per_read
            self._split = groups, len(slots), split_prefixes(groups, slots, self._fill, per_read)
        return StepLayout.of(rows, self._fill, self._split[2])

    def _run_eagerly(self, layout: StepLayout) -> Forward:
        return self._run(layout, upload(layout.values, self._device))

    def _run(self, layout: StepLayout, values: Tensor) -> Forward:
        step, token_slots = layout.advance(values, self.tables, self._caches)
        last = hidden = self.model.forward(step)
        if layout.num_tokens > layout.num_decodes:
            last = hidden[step.batch.query_starts[1:] - 1]
        return Forward(hidden, last, step.batch.slots, step.batch.seq_lens, token_slots)

    def _copy_blocks(self, copies: dict[int, int]) -> None:
        # As rows of one table: torch would launch a kernel for every 2 GiB of any other dimension.
        halves, blocks = self.kv_cache.shape[0] * 2, self.kv_cache.shape[2]
        table = self.kv_cache.view(halves * blocks, -1).view(torch.uint8)
        if table.shape[1] % 16 == 0:
            table = table.view(torch.complex128)  # the widest type, for the fewest loads
        pairs = np.array([list(copies), list(copies.values())])[:, None]
        rows = upload(pairs + np.arange(halves)[:, None] * blocks, self._device)
        at_once = max(1, _COPY_BYTES // (len(copies) * table[0].nbytes))
        for targets, sources in rows.split(at_once, dim=1):
            table[targets] = table[sources]
