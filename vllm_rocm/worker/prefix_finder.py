"""Finds the decoding rows that begin with the same blocks, where reading those once would pay."""

import numpy as np

from vllm_rocm.kernels.prefix_split import PrefixGroup
from vllm_rocm.ops.decode_attention import DecodeAttention
from vllm_rocm.ops.dispatch import Choices
from vllm_rocm.ops.shared_prefix import SharedPrefix
from vllm_rocm.plan import BeamStep, Plan
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Ints

# It costs a launch, and a result for each row to write and to read again.
_LEAST_SAVED_BYTES = 2**24  # in each layer
_LEAST_SAVED_SHARE = 0.15
_LEAST_LENGTH = 128
_LOOK_AGAIN_TOKENS = 32


def finder_for(choices: Choices, tables: SlotTables, *, forced: bool) -> "PrefixFinder | None":
    """None unless every layer without a window can share.

    The reference decoding could not take in the results.
    """
    layers = {
        each
        for uses in choices.sites.values()
        for each in uses
        if isinstance(each, DecodeAttention) and not each.window
    }
    sharing = [SharedPrefix.before(decode) for decode in layers]
    if not layers or not all(map(choices.has_kernel, [*layers, *sharing])):
        return None
    rows_per_read = min(each.rows_per_read for each in sharing)
    token_bytes = min(each.cache.bytes_per_token for each in sharing)
    return PrefixFinder(tables, rows_per_read, token_bytes, forced=forced)


class PrefixFinder:
    def __init__(
        self, tables: SlotTables, rows_per_read: int, token_bytes: int, *, forced: bool
    ) -> None:
        """`token_bytes` is of one layer."""
        self.rows_per_read, self._token_bytes, self._forced = rows_per_read, token_bytes, forced
        self._blocks, self._block_size = tables.first_table_on_host, tables.block_size
        self._key: tuple[bytes, int] | None = None
        self._groups: list[PrefixGroup] = []
        self._saved = 0

    def groups(self, plan: Plan, slots: Ints, lens: Ints) -> list[PrefixGroup]:
        """Call it for every plan, with the decoding rows. The same list means the same groups."""
        for step in plan.beams:
            self._blur(step)
        if len(slots) < 2:
            self._key = None
            return []
        # Beams come to share more as they go on, so it looks again now and then.
        key = (slots.tobytes(), int(lens[0]) // _LOOK_AGAIN_TOKENS)
        if plan.admissions or key != self._key:
            self._key, (self._groups, self._saved) = key, self._find(slots, lens)
        if not self._groups or self._forced:
            return self._groups
        enough = max(_LEAST_SAVED_BYTES / self._token_bytes, _LEAST_SAVED_SHARE * lens.sum())
        return self._groups if self._saved >= enough else []

    def _blur(self, step: BeamStep) -> None:
        """The device trades blocks among beams, so only those that all hold surely match."""
        slots, end = np.array(step.slots), -(-step.length // self._block_size)
        self._blocks[slots, step.common : end] = -1 - slots[:, None]
        self._blocks[slots, : step.common] = self._blocks[slots[0], : step.common]

    def _find(self, slots: Ints, lens: Ints) -> tuple[list[PrefixGroup], int]:
        if len(set(self._blocks[slots, 0].tolist())) == len(slots):
            return [], 0
        # No prefix is longer than the second longest row, however long the longest is.
        tables = self._blocks[slots, : int(np.sort(lens)[-2]) // self._block_size + 1]
        # In sorted order, the rows of every prefix are neighbours.
        order = np.array(sorted(range(len(slots)), key=lambda row: tables[row].tobytes()))
        tables = tables[order]  # two rows differ at the latest in the block that one of them writes
        common = (tables[1:] == tables[:-1]).argmin(axis=1) * self._block_size
        return self._best(order.tolist(), common.tolist())

    def _best(self, rows: list[int], common: list[int]) -> tuple[list[PrefixGroup], int]:
        """Prefixes nest, and a row has only one. Returns the choice that saves most, and how much.

        `common[i]` is the length that rows i and i + 1 share.
        """
        least = 1 if self._forced else _LEAST_LENGTH
        # The prefixes that are still open, shortest first, each with its first row and the best
        # choice among the longer ones inside it.
        stack: list[tuple[int, int, list[PrefixGroup], int]] = [(0, 0, [], 0)]
        for last, length in enumerate([*(n if n >= least else 0 for n in common), 0]):
            first, saved = last, 0
            groups: list[PrefixGroup] = []
            while stack[-1][0] > length:
                prefix, first, inner, inner_saved = stack.pop()
                groups, saved, count = inner + groups, inner_saved + saved, last + 1 - first
                reads = -(-count // self.rows_per_read)
                if (saved_by_prefix := (count - reads) * prefix) > saved:
                    groups, saved = [PrefixGroup(rows[first : last + 1], prefix)], saved_by_prefix
            if stack[-1][0] == length:
                _, first, inner, inner_saved = stack.pop()
                groups, saved = inner + groups, inner_saved + saved
            stack.append((length, first, groups, saved))
        return stack[0][2], stack[0][3]
