"""A step's rows as one int32 array, and the model's input that the device derives from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_rocm.kernels.arguments import PagedBatch, SharedPrefixes
from vllm_rocm.kernels.decode_split import PART_FIELDS, split_decodes
from vllm_rocm.kernels.prefix_split import PIECE_FIELDS, PrefixSplit
from vllm_rocm.kernels.slots import Located, StepRows
from vllm_rocm.kernels.states import StateBatch
from vllm_rocm.layers.step_input import LayerStep, StepInput
from vllm_rocm.ops.common.probe import Kernel
from vllm_rocm.plan import Snapshot
from vllm_rocm.worker.kv_cache import LayerView, StatePool
from vllm_rocm.worker.slot_tables import SlotTables

Ints = NDArray[np.int32]
TargetParts = Mapping[int, int]  # from `parts_to_fill`, for each window that layers have; 0: none

PROMPT_ROWS = 8  # the most in a graph


class Room(NamedTuple):
    """What a graph with prompts takes at most. Its sizes never change, so it pads every step."""

    tokens: int
    decodes: int


@dataclass(frozen=True, slots=True)
class Rows:
    """One entry for each sequence of a step. Those of one new token come first.

    Each draft is a decoding row of its own, in its sequence's slot. So every kernel and rule treats
    it as the step that it would otherwise have taken.
    """

    slots: Ints
    num_new: Ints
    max_lens: Ints
    token_slots: Ints  # where the sampled token goes: the spare slot, for a chunk inside a prompt
    offsets: Ints  # from the slot's first token that is not computed

    @property
    def num_decodes(self) -> int:
        return int(np.count_nonzero(self.num_new == 1))

    @staticmethod
    def padding(num_new: list[int], spare_slot: int) -> "Rows":
        counts = np.array(num_new, np.int32)
        slots = np.full_like(counts, spare_slot)
        return Rows(slots, counts, counts, slots, np.zeros_like(counts))

    def padded_to(self, size: int, spare_slot: int) -> "Rows":
        if size == len(self.slots):
            return self
        more = Rows.padding([1] * (size - len(self.slots)), spare_slot)
        return Rows(
            *(np.concatenate([getattr(self, name), getattr(more, name)]) for name in self.__slots__)
        )

    def spread_over(self, room: Room, spare_slot: int) -> "SpreadRows":
        """Idle rows fill up the decodes and the prompts. A last one takes the spare tokens."""
        real, count = np.arange(len(self.slots)), room.decodes + PROMPT_ROWS + 1
        real[self.num_decodes :] += room.decodes - self.num_decodes
        columns = np.zeros((len(Rows.__slots__), count), np.int32)
        columns[0] = columns[3] = spare_slot
        columns[1:3, -1] = room.tokens - self.num_new.sum()
        columns[:, real] = [getattr(self, name) for name in Rows.__slots__]
        return SpreadRows(Rows(*columns), room.decodes, np.resize(real, count).astype(np.int32))


class SpreadRows(NamedTuple):
    rows: Rows
    num_decodes: int  # with the idle ones
    real: Ints  # where the step's own rows went, repeated to the same length


@dataclass(frozen=True, slots=True)
class StepLayout:
    """For rows that all decode, everything but `values` depends on their number, on whether
    they share prefixes, and on whether they are adapted. For spread rows, it depends on the room.
    """

    values: Ints
    sections: tuple[slice, ...]
    windows: tuple[int, ...]  # each has its own split of the decodes
    num_decodes: int
    num_tokens: int
    prefix_results: int  # the room for them; 0 if no prefix is shared
    prompt_sizes: list[tuple[int, int]]
    snapshots: list[tuple[int, int]]  # as `StateBatch` has them
    adapted: bool  # some row may have an adapter
    is_spread: bool

    @staticmethod
    def of(
        given: Rows | SpreadRows,
        target_parts: TargetParts,
        shared: PrefixSplit | None = None,
        snapshots: Sequence[Snapshot] = (),
        adapted: bool = False,
    ) -> "StepLayout":
        """The `snapshots` are of rows with several tokens."""
        is_spread, decodes = isinstance(given, SpreadRows), given.num_decodes
        rows, _, real = given if isinstance(given, SpreadRows) else (given, 0, given.slots[:0])
        busy = int(np.count_nonzero(rows.num_new[:decodes])) if is_spread else decodes
        starts = np.concatenate([[0], np.cumsum(rows.num_new)])
        copies = np.array([each.pages for each in snapshots], np.int32).ravel()
        arrays = [rows.slots, rows.token_slots, rows.offsets, starts, copies, real]
        for window, target in target_parts.items():
            lens = np.minimum(rows.max_lens[:busy], window or rows.max_lens[:busy])
            heads = None if window or shared is None else shared.heads
            arrays += map(np.ravel, split_decodes(lens, rows.slots[:busy], target, heads, decodes))
        arrays += [] if shared is None else [shared.pieces.ravel(), shared.members.ravel()]
        sections, end = [], 0
        for array in arrays:
            sections.append(slice(end, end + len(array)))
            end += -(-len(array) // 4) * 4  # 16-byte alignment, so that no kernel compiles anew
        values = np.zeros(end, np.int32)
        for section, array in zip(sections, arrays, strict=True):
            values[section] = array
        results = 0 if shared is None else shared.most_results
        new, bounds = rows.num_new[decodes:].tolist(), rows.max_lens[decodes:].tolist()
        prompts = [] if is_spread else list(zip(new, bounds, strict=True))
        row_of = {slot: row for row, slot in enumerate(rows.slots.tolist())} if snapshots else {}
        stops = [
            (row := row_of[each.slot], int(starts[row + 1] - rows.max_lens[row]) + each.length)
            for each in snapshots
        ]
        windows, tokens = tuple(target_parts), int(starts[-1])
        return StepLayout(
            values,
            tuple(sections),
            windows,
            decodes,
            tokens,
            results,
            prompts,
            stops,
            adapted,
            is_spread,
        )

    @property
    def has_prompts(self) -> bool:
        return self.is_spread or self.num_tokens > self.num_decodes

    def advance(
        self,
        values: Tensor,
        locate: Kernel,
        tables: SlotTables,
        layers: Sequence[LayerView],
        pool: StatePool | None = None,
        ahead: int = 0,
        lags: bool = False,
    ) -> tuple[StepInput, Tensor, Tensor]:
        """Move each slot on by its new tokens. Returns the model's input, the token slots, and
        if the rows are spread, which of them are real.

        `values` is on the device. The host never needs to know a length or a token for this.
        With speculation the verifier moves the slots on. The ids are of the tokens `ahead`.
        With `lags`, rotary positions stay behind after images.
        """
        arrays = [values[at] for at in self.sections]
        slots, token_slots, offsets, starts, copies, real, *splits = arrays
        shared = None
        if self.prefix_results:
            pieces, members = arrays[-2].view(-1, PIECE_FIELDS), arrays[-1].view(-1, 2)
            shared = SharedPrefixes(pieces, members, self.prefix_results)
        rows = StepRows(slots, offsets, starts, self.num_tokens)
        found: Located = locate(tables.computed, tables.views(ahead), rows, not tables.num_drafts)
        states = None
        if pool is not None:
            pages = tables.state_pages[slots]
            if self.snapshots:
                pages = torch.cat([pages, copies.view(len(self.snapshots), -1)])
            cells = (pages[..., None] + pool.firsts).flatten(1)
            counts, drafts = [count for count, _ in self.prompt_sizes], offsets[: self.num_decodes]
            states = StateBatch(pool.cells, cells, found.before, drafts, counts, self.snapshots)
        paged = {}
        for table, window in {layer[1:] for layer in layers}:
            parts, merges = splits[2 * self.windows.index(window) :][:2]
            batch = PagedBatch(
                tables.pages[table],
                slots,
                found.seq_lens,
                starts,
                self.num_decodes,
                parts.view(-1, PART_FIELDS),
                merges.view(-1, 4),
                None if window else shared,
                self.prompt_sizes,
                has_idle_rows=self.is_spread,
            )
            paged[table, window] = batch, found.places[table]
        step = StepInput(
            token_ids=found.token_ids,
            positions=found.positions,
            rotary_lens=found.rotary_lens,
            layers=[LayerStep(layer.kv, *paged[layer[1:]]) for layer in layers],
            states=states,
            adapters=tables.adapters_of(found.slots) if self.adapted else None,
        )
        if lags:
            step.rotary_positions = (found.positions - tables.rotary_lags[found.slots])[:, None]
        return step, token_slots, real
