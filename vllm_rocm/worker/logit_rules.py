"""Biases, bans and penalties, applied on the device from its own table of tokens.

They keep no state of their own, so they are right under overlap and after preemption. Sequences
with the same rules share their tables, and a table is padded only to others of like size.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_rocm.kernels.transfer import upload
from vllm_rocm.plan import Plan
from vllm_rocm.worker.rule_tables import Effect, Outputs, RuleTable, bans, rule_tables
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Ints, Rows

_NO_PENALTIES = (0.0, 0.0, 1.0)
_ROWS_AT_ONCE, _ENTRIES_AT_ONCE = 128, 2**20  # bound the scratch memory
_FEW_ENTRIES, _FEW_TOKENS = 64, 2048  # padding to so many costs less than further launches


@dataclass(frozen=True)
class _Rules:
    tables: list[RuleTable]
    penalties: tuple[float, float, float]  # presence, frequency, repetition


class _Stack(NamedTuple):
    """The distinct tables of one effect and of like size."""

    effect: Effect
    tables: Tensor  # [tables, fields, entries]
    users: Tensor  # [rows, (row, its table)]
    cost: int


class _BatchRules(NamedTuple):
    """They last as long as the sequences keep their rows."""

    stacks: list[_Stack]
    reach: int
    penalized: list[int]  # rows
    penalties: Tensor  # [rows, (row, presence, frequency, repetition)]


class LogitRules:
    def __init__(self, tables: SlotTables, vocab_size: int) -> None:
        self._tables, self._vocab_size, self._device = tables, vocab_size, tables.tokens.device
        clear = torch.arange(256)[:, None] >> torch.arange(8) & 1 == 0
        self._bans_by_octet = bans(clear).to(self._device)
        self._by_slot: dict[int, _Rules] = {}
        self._in_use: WeakValueDictionary[tuple[object, ...], _Rules] = WeakValueDictionary()
        self._batch: tuple[bytes, _BatchRules | None] = (b"", None)

    def update(self, plan: Plan) -> None:
        for slot in plan.releases:
            self._by_slot.pop(slot, None)
        # Samples name the very same tuples, which need not be read again for each.
        by_identity: dict[tuple[object, ...], _Rules] = {}
        for new in plan.admissions:
            self._by_slot.pop(new.slot, None)
            self._batch, s = (b"", None), new.sampling
            lists = (s.logit_bias, s.allowed_token_ids, s.bad_sequences, s.ending_token_ids)
            penalties = (s.presence_penalty, s.frequency_penalty, s.repetition_penalty)
            if not any(lists) and penalties == _NO_PENALTIES:
                continue
            identity = (*map(id, lists), s.min_tokens, penalties)
            if identity not in by_identity:
                content = (*lists, s.min_tokens, penalties)
                by_identity[identity] = self._in_use.get(content) or self._in_use.setdefault(
                    content, _Rules(rule_tables(s, self._vocab_size), penalties)
                )
            self._by_slot[new.slot] = by_identity[identity]

    def apply(
        self, logits: Tensor, rows: Rows, slots: Tensor, lens: Tensor, *, keep: bool
    ) -> Tensor:
        """With `keep`, the logits that were given stay as they are."""
        if not self._by_slot:
            return logits
        if self._batch[0] != (key := rows.slots.tobytes()):
            self._batch = (key, self._gather(rows))
        if (rules := self._batch[1]) is None:
            return logits
        logits, prompt_lens = logits.to(torch.float32, copy=keep), self._tables.prompt_lens[slots]
        if rules.stacks:
            self._apply_tables(logits, rules, slots, lens, prompt_lens)
        for run, longest in _runs_of_like_length(rows.max_lens[rules.penalized]):
            at_once = max(1, min(_ROWS_AT_ONCE, 2 * _ENTRIES_AT_ONCE // longest))
            for part in rules.penalties[run].split(at_once):
                row = part[:, 0].long()
                history = self._tables.tokens[slots[row], :longest]
                _penalize(logits, row, history, prompt_lens[row], lens[row], part[:, 1:])
        return logits

    def mask(self, logits: Tensor, rows: list[int], bits: NDArray[np.int32]) -> Tensor:
        """New logits, in which those rows' tokens are banned unless their bit is set."""
        octets = np.full((len(logits), bits.strides[0]), 0xFF, np.uint8)
        octets[rows] = bits.view(np.uint8)
        bans = self._bans_by_octet.to(logits.dtype)[upload(octets, self._device).int()]
        return logits + bans.flatten(1)[:, : logits.shape[1]]

    def _apply_tables(
        self, logits: Tensor, rules: _BatchRules, slots: Tensor, lens: Tensor, prompt_lens: Tensor
    ) -> None:
        counts, latest = (lens - prompt_lens).clamp_(min=0), None
        if rules.reach:
            places = lens[:, None] - torch.arange(rules.reach, device=self._device)
            latest = self._tables.tokens[slots[:, None], places.clamp(min=0)]
            latest.masked_fill_(places < prompt_lens[:, None], -1)
        for effect, tables, users, cost in rules.stacks:
            for some in users.split(max(1, _ENTRIES_AT_ONCE // cost)):
                row, own = some.unbind(dim=1)
                outputs = Outputs(row, counts[row], None if latest is None else latest[row])
                effect(logits, outputs, tables if len(tables) == 1 else tables[own])

    def _gather(self, rows: Rows) -> _BatchRules | None:
        found = map(self._by_slot.get, rows.slots.tolist())
        if not (ruled := {row: rules for row, rules in enumerate(found) if rules}):
            return None
        alike: dict[tuple[Effect, int], dict[int, RuleTable]] = defaultdict(dict)
        for row, rules in ruled.items():
            for table in rules.tables:
                alike[table.effect, _size_class(table.values.shape[1], _FEW_ENTRIES)][row] = table
        penalties = {row: r.penalties for row, r in ruled.items() if r.penalties != _NO_PENALTIES}
        listed = np.array([(row, *amounts) for row, amounts in penalties.items()], np.float32)
        stacks = [self._stack(by_row) for by_row in alike.values()]
        reach = max((table.reach for r in ruled.values() for table in r.tables), default=0)
        return _BatchRules(stacks, reach, list(penalties), upload(listed, self._device))

    def _stack(self, by_row: dict[int, RuleTable]) -> _Stack:
        places = {table: at for at, table in enumerate(dict.fromkeys(by_row.values()))}
        widest = max(places, key=lambda table: table.values.shape[1])
        padded = np.zeros((len(places), *widest.values.shape), np.int32)
        for table, at in places.items():
            padded[at, :, : table.values.shape[1]] = table.values
        users = np.array([(row, places[table]) for row, table in by_row.items()])
        return _Stack(
            widest.effect, upload(padded, self._device), upload(users, self._device), widest.cost
        )


def _size_class(size: int, few: int) -> int:
    """Sizes of one class are all few, or within a factor of 4."""
    return ((size // few).bit_length() + 1) // 2


def _runs_of_like_length(lens: Ints) -> Iterator[tuple[slice, int]]:
    """Each with its longest. Rows come sorted by length, so there are few."""
    first = 0
    for _, group in itertools.groupby(lens.tolist(), lambda n: _size_class(n, _FEW_TOKENS)):
        run = list(group)
        yield slice(first, first + len(run)), max(run)
        first += len(run)


def _penalize(
    logits: Tensor, row: Tensor, history: Tensor, prompt_lens: Tensor, lens: Tensor, amounts: Tensor
) -> None:
    """Only the tokens seen are touched. One seen twice is written twice, with the same value."""
    presence, frequency, repetition = amounts[:, :, None].unbind(dim=1)
    position = torch.arange(history.shape[1], device=logits.device)
    seen = position < lens[:, None]
    tokens = history.where(seen, history[:, :1]).clamp_(min=0).long()
    generated = (seen & (position >= prompt_lens[:, None])).int()
    counts = generated.new_zeros(len(row), logits.shape[1]).scatter_add_(1, tokens, generated)
    count, x = counts.gather(1, tokens), logits[row[:, None], tokens]
    x = torch.where(x > 0, x / repetition, x * repetition)
    logits[row[:, None], tokens] = x - frequency * count - presence * (count > 0)
