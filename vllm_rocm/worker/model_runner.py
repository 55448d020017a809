"""Turns a plan into queued device work. Nothing here waits for the device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.config import SchedulerConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.prefix_split import PrefixGroup, PrefixSplit, split_prefixes
from vllm_rocm.kernels.transfer import upload
from vllm_rocm.layers.step_input import StepInput, only
from vllm_rocm.models.family import Model
from vllm_rocm.plan import Plan, Snapshot, TokenMasks
from vllm_rocm.worker.beams import Beams
from vllm_rocm.worker.drafts.proposer import Proposer
from vllm_rocm.worker.drafts.verifier import Verifier
from vllm_rocm.worker.graph_check import replays_are_right
from vllm_rocm.worker.graphs import StepGraphs, graph_sizes, prompt_rooms
from vllm_rocm.worker.images import Images
from vllm_rocm.worker.kv_cache import KVCache, LayerView
from vllm_rocm.worker.pooler import Pooler
from vllm_rocm.worker.prefix_finder import PrefixFinder
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Room, Rows, StepLayout, TargetParts
from vllm_rocm.worker.step_sampler import Forward, PendingResult, StepSampler

_ROUNDED_LENGTH = 32


class ModelRunner:
    def __init__(
        self,
        model: Model,
        tables: SlotTables,
        cache: KVCache,
        layers: Sequence[LayerView],
        target_parts: TargetParts,
        finder: PrefixFinder | None,
        group: Group,
        proposer: Proposer | None = None,
        images: Images | None = None,
        logprobs_mode: str = "raw_logprobs",
    ) -> None:
        """`layers` are the model's in the cache."""
        self.model, self.cache, self.tables, self._layers = model, cache, tables, layers
        self.graphs: StepGraphs[Forward] | None = None
        self.images, self._lags = images, bool(images and images.tower.vision.axes)
        self.steps_sharing_prefixes = 0
        self._target_parts, self._finder, self._device = target_parts, finder, tables.tokens.device
        self.verifier = Verifier(model, proposer, tables, group) if proposer else None
        beams = Beams(tables, cache, group)
        head = model.pooling_head
        self._sampler = (
            Pooler(head)
            if head
            else StepSampler(model, tables, group, self.verifier, beams, logprobs_mode)
        )
        self._every_token = bool(self.verifier or (head and head.reads_every_token))
        self._drafting: list[int] = []  # tickets
        self._split: tuple[list[PrefixGroup], int, PrefixSplit] | None = None  # the last one made
        self._decodes: tuple[object, list[PrefixGroup] | None, StepLayout] | None = None  # likewise
        self._unsampled: Callable[[TokenMasks | None], PendingResult] | None = None

    @torch.inference_mode()
    def forward(self, plan: Plan) -> None:
        self.tables.apply(plan)
        for place, adapter in plan.adapter_loads.items():
            assert self.model.adapters is not None
            self.model.adapters.load(place, adapter.factors)
        for blocks, data in plan.block_loads:
            self.cache.load(blocks, data)
        if copies := plan.page_copies:
            self.cache.copy(upload(np.array([list(copies), list(copies.values())]), self._device))
        rows, order = self._rows(plan)
        if self.verifier is not None:
            self._drafting = [plan.tickets[entry] for entry in order[:: self.tables.num_drafts + 1]]
            self.verifier.draft(rows, len(plan.drafting))
        decodes, groups = rows.num_decodes, None
        if self._finder is not None:
            apart = 0 if plan.drafting else decodes  # it takes each row to have a slot of its own
            groups = self._finder.groups(plan, rows.slots[:apart], rows.max_lens[:apart]) or None
            self.steps_sharing_prefixes += groups is not None
        long = set(rows.slots[decodes:].tolist()) if plan.snapshots else ()
        add_images = self.images.for_step(plan, rows) if self.images else None
        if self.graphs and not add_images and (padded := self._for_a_graph(rows, groups)):
            output = self.graphs.replay(padded)
        else:
            on_the_way = [each for each in plan.snapshots if each.slot in long]
            layout, scores = self._layout(rows, groups, on_the_way), bool(plan.prompt_spans)
            output = self._run(layout, upload(layout.values, self._device), scores, add_images)
        if afterwards := [each for each in plan.snapshots if each.slot not in long]:
            made = upload(np.array([[each.slot, *each.pages] for each in afterwards]), self._device)
            pairs = made[:, 1:], self.tables.state_pages[made[:, 0]]
            self.cache.copy(torch.stack(pairs).flatten(1))
        reads = {ticket: self.cache.read(blocks) for ticket, blocks in plan.block_reads.items()}
        self._unsampled = self._sampler.prepare(plan, rows, order, output, reads)

    def drafts(self) -> dict[int, list[int]]:
        assert self.verifier is not None
        return dict(zip(self._drafting, self.verifier.drafts_on_host(), strict=False))

    @torch.inference_mode()
    def sample(self, masks: TokenMasks | None) -> PendingResult:
        assert self._unsampled is not None, "sample follows forward"
        sample, self._unsampled = self._unsampled, None
        return sample(masks)

    @torch.inference_mode()
    def capture_graphs(
        self, limits: SchedulerConfig, prompt_tokens: int, *, for_drafts: bool
    ) -> bool:
        """Steps with prompts get them up to `prompt_tokens`. Returns whether replays are right."""
        layouts = [
            self._padding(size, sharing=sharing)
            for sharing in ([False, True] if self._finder else [False])
            for size in graph_sizes(limits, sharing=sharing)
        ]
        prompt = Rows.padding([2], self.tables.spare_slot)
        longest = min(prompt_tokens, self.tables.max_len)
        rooms = prompt_rooms(limits, longest, self.model.hidden_width)
        layouts += [self._spread(prompt, room) for room in rooms]
        if self.model.adapters:
            layouts += [replace(layout, adapted=True) for layout in layouts]
        self.graphs = StepGraphs(self._run, layouts, self._device)
        right = replays_are_right(
            self.graphs,
            self._run,
            self.tables,
            self.cache,
            self._target_parts,
            self.model.vocab_size,
        )
        if self.verifier and for_drafts:
            right &= self.verifier.proposer.capture_graphs(limits)
        return right

    def drop_graphs(self) -> None:
        self.graphs = None
        if self.verifier:
            self.verifier.proposer.graphs = None

    @torch.inference_mode()
    def warm_up_sharing(self, max_num_seqs: int) -> None:
        for size in {1, max_num_seqs} if self._finder else ():
            layout = self._padding(size, sharing=True)
            self._run(layout, upload(layout.values, self._device))

    def _rows(self, plan: Plan) -> tuple[Rows, list[int]]:
        """And the plan's entry for each."""
        columns = np.array([plan.slots, plan.num_new, plan.max_lens, plan.samples], np.int32)
        kinds = np.minimum(columns[1], 2)
        kinds[plan.drafting] = 0
        # Decodes before prompts, and the longest first, so that the short ones fill the gaps.
        order = np.lexsort((-columns[2], kinds))
        offsets = np.zeros(len(order), np.int32)
        if count := len(plan.drafting):
            per_slot = np.arange(self.tables.num_drafts + 1, dtype=np.int32)
            order = np.concatenate([order[:count].repeat(len(per_slot)), order[count:]])
            offsets = np.concatenate([np.tile(per_slot, count), offsets[count:]])
        slots, num_new, max_lens, samples = columns[:, order]
        token_slots = np.where(samples, slots, self.tables.spare_slot)
        return Rows(slots, num_new, max_lens + offsets, token_slots, offsets), order.tolist()

    def _for_a_graph(self, rows: Rows, groups: list[PrefixGroup] | None) -> StepLayout | None:
        """None if no graph takes such a step."""
        assert self.graphs is not None
        if rows.num_decodes < len(rows.slots):
            room = None if groups else self.graphs.room_for(rows)
            return room and self._spread(rows, room)
        # The lengths only guide the split. Rounded, they let a few rows keep one layout for long.
        lens = (rows.max_lens + _ROUNDED_LENGTH - 1) & -_ROUNDED_LENGTH
        columns = rows.slots, rows.token_slots, rows.offsets, lens
        key = b"".join(each.tobytes() for each in columns), self._is_adapted(rows)
        if (last := self._decodes) is not None and last[0] == key and last[1] is groups:
            return last[2]
        if (size := self.graphs.size_for(len(lens), sharing=groups is not None)) is None:
            return None
        padded = replace(rows, max_lens=lens).padded_to(size, self.tables.spare_slot)
        self._decodes = key, groups, self._layout(padded, groups)
        return self._decodes[2]

    def _padding(self, size: int, *, sharing: bool) -> StepLayout:
        rows = Rows.padding([1] * size, self.tables.spare_slot)
        return self._layout(rows, [] if sharing else None)

    def _spread(self, rows: Rows, room: Room) -> StepLayout:
        spread = rows.spread_over(room, self.tables.spare_slot)
        return StepLayout.of(spread, self._target_parts, adapted=self._is_adapted(rows))

    def _is_adapted(self, rows: Rows) -> bool:
        return bool(self.model.adapters and self.tables.has_adapter[rows.slots].any())

    def _layout(
        self, rows: Rows, groups: list[PrefixGroup] | None, snapshots: Sequence[Snapshot] = ()
    ) -> StepLayout:
        adapted = self._is_adapted(rows)
        if groups is None or self._finder is None:
            return StepLayout.of(rows, self._target_parts, None, snapshots, adapted)
        last = self._split
        is_current = last is not None and last[0] is groups and last[1] == rows.num_decodes
        if last is None or not is_current:
            slots, per_read = rows.slots[: rows.num_decodes], self._finder.rows_per_read
            split = split_prefixes(groups, slots, self._target_parts[0], per_read)
            last = self._split = groups, len(slots), split
        return StepLayout.of(rows, self._target_parts, last[2], snapshots, adapted)

    def _run(
        self,
        layout: StepLayout,
        values: Tensor,
        scores_prompts: bool = False,
        add_images: Callable[[StepInput], None] | None = None,
    ) -> Forward:
        arguments = values, self.model.locate, self.tables, self._layers, self.cache.states
        step, token_slots, real = layout.advance(*arguments, lags=self._lags)
        if add_images is not None:
            add_images(step)
        batch, every_token = step.layers[0].batch, self._every_token or scores_prompts
        lasts = batch.query_starts[1:] - 1 if layout.has_prompts else None
        of_rows = batch.slots, batch.seq_lens, token_slots
        if layout.is_spread and lasts is not None:  # one graph serves steps with scores too
            every_token, lasts = True, lasts[real]
            of_rows = batch.slots[real], batch.seq_lens[real], token_slots[real]
        finishes_all = every_token or layout.adapted  # so that row i of every GEMM is token i
        step.wanted, adapters = None if finishes_all else lasts, self.model.adapters
        with adapters.applied(step.adapters) if adapters else nullcontext():
            hidden = self.model.forward(step)
        last = only(lasts, hidden) if finishes_all else hidden
        hidden = hidden if every_token else last
        return Forward(hidden, last, *of_rows, step.states)
