"""Biases, bans and penalties, applied on the device from its own table of tokens.

They keep no state of their own, so they are right under overlap and after preemption. Bans add
-inf rather than overwrite, so that a NaN from the model still reaches the sampler.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_rocm.plan import Plan, Sampling
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Rows
from vllm_rocm.worker.transfer import upload

_ALWAYS = 2**31 - 1
_ANY_TOKEN = -2
_NO_PENALTIES = (0.0, 0.0, 1.0)
_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 128, 2**21  # bound the scratch memory


@dataclass(frozen=True)
class _Rules:
    """One sequence's, made once at its admission."""

    biases: NDArray[np.int32]  # [n, (token, until, amount's bits)]: while the output is shorter
    bans: NDArray[np.int32]  # [n, longest], each bad sequence filled on the left with _ANY_TOKEN
    forbidden: Tensor | None  # bool [vocabulary]
    penalties: tuple[float, float, float]  # presence, frequency, repetition


@dataclass(frozen=True)
class _BatchRules:
    """The same tables with the row in front. They last as long as the sequences keep their rows."""

    biases: Tensor | None
    bans: Tensor | None
    limited: Tensor | None  # the rows that have
    forbidden: list[Tensor]  # these masks
    penalties: Tensor | None
    penalized: list[int]


class LogitRules:
    def __init__(self, tables: SlotTables, vocab_size: int) -> None:
        self._tables, self._vocab_size, self._device = tables, vocab_size, tables.tokens.device
        clear = torch.arange(256)[:, None] >> torch.arange(8) & 1 == 0
        self._bans_by_octet = _bans(clear).to(self._device)
        self._by_slot: dict[int, _Rules] = {}
        self._batch: tuple[bytes, _BatchRules | None] = (b"", None)

    def update(self, plan: Plan) -> None:
        for slot in plan.releases:
            self._by_slot.pop(slot, None)
        previous, rules = None, None
        for new in plan.admissions:
            self._by_slot.pop(new.slot, None)
            self._batch = (b"", None)
            if new.sampling is not previous:  # warm-up admits a whole batch of one
                previous, rules = new.sampling, self._compile(new.sampling)
            if rules is not None:
                self._by_slot[new.slot] = rules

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
        if rules.limited is not None:
            for at in range(0, len(rules.forbidden), _ROWS_AT_ONCE):
                some = slice(at, at + _ROWS_AT_ONCE)
                logits[rules.limited[some]] += _bans(torch.stack(rules.forbidden[some]))
        if rules.biases is not None:
            row, token, until, bits = rules.biases.unbind(dim=1)
            active = (lens - prompt_lens)[row] < until
            _add(logits, row, token, bits.view(torch.float32).where(active, 0.0))
        if rules.bans is not None:
            row, lead, token = rules.bans[:, 0], rules.bans[:, 1:-1], rules.bans[:, -1]
            position = lens[row, None] + torch.arange(-lead.shape[1], 0, device=self._device)
            recent = self._tables.tokens[slots[row, None], position.clamp(min=0)]
            matches = (recent == lead) & (position >= prompt_lens[row, None])
            _add(logits, row, token, _bans((matches | (lead == _ANY_TOKEN)).all(dim=1)))
        if rules.penalties is not None:
            longest = int(rows.max_lens[rules.penalized].max())
            at_once = max(1, min(_ROWS_AT_ONCE, _TOKENS_AT_ONCE // longest))
            for part in rules.penalties.split(at_once):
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

    def _compile(self, s: Sampling) -> _Rules | None:
        entries = [(token, _ALWAYS, bias) for token, bias in s.logit_bias]
        entries += [(token, s.min_tokens, -math.inf) for token in s.ending_token_ids]
        penalties = (s.presence_penalty, s.frequency_penalty, s.repetition_penalty)
        if not (entries or s.bad_sequences or s.allowed_token_ids or penalties != _NO_PENALTIES):
            return None
        biases = np.array(entries, "i4,i4,f4").view(np.int32).reshape(-1, 3)
        longest = max(map(len, s.bad_sequences), default=1)
        padded = [(_ANY_TOKEN,) * (longest - len(bad)) + bad for bad in s.bad_sequences]
        forbidden = None
        if s.allowed_token_ids:
            mask = np.ones(self._vocab_size, np.bool_)
            mask[np.array(s.allowed_token_ids)] = False
            forbidden = upload(mask, self._device)
        return _Rules(biases, np.array(padded, np.int32).reshape(-1, longest), forbidden, penalties)

    def _gather(self, rows: Rows) -> _BatchRules | None:
        found = map(self._by_slot.get, rows.slots.tolist())
        if not (ruled := {row: rules for row, rules in enumerate(found) if rules}):
            return None
        masks = {row: r.forbidden for row, r in ruled.items() if r.forbidden is not None}
        penalties = [
            (row, *r.penalties) for row, r in ruled.items() if r.penalties != _NO_PENALTIES
        ]
        return _BatchRules(
            biases=self._upload(_joined({row: r.biases for row, r in ruled.items()})),
            bans=self._upload(_joined({row: r.bans for row, r in ruled.items()})),
            limited=self._upload(np.array(list(masks))),
            forbidden=list(masks.values()),
            penalties=self._upload(np.array(penalties, np.float32)),
            penalized=[int(entry[0]) for entry in penalties],
        )

    def _upload(self, table: NDArray[Any]) -> Tensor | None:
        return upload(table, self._device) if len(table) else None


def _joined(tables: dict[int, NDArray[np.int32]]) -> NDArray[np.int32]:
    """One under the other, flush right, with each entry's row in the first column."""
    width = 1 + max(table.shape[1] for table in tables.values())
    joined, at = np.full((sum(map(len, tables.values())), width), _ANY_TOKEN, np.int32), 0
    for row, table in tables.items():
        if len(table):
            joined[at : at + len(table), 0] = row
            joined[at : at + len(table), -table.shape[1] :] = table
            at += len(table)
    return joined


def _bans(banned: Tensor) -> Tensor:
    return torch.zeros_like(banned, dtype=torch.float32).masked_fill_(banned, -math.inf)


def _add(logits: Tensor, row: Tensor, token: Tensor, amount: Tensor) -> None:
    flat = logits.as_strided([(len(logits) - 1) * logits.stride(0) + logits.shape[1]], [1])
    flat.index_add_(0, row.long() * logits.stride(0) + token, amount)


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
