"""Biases, bans and penalties, applied on the device from its own table of tokens.

They keep no state of their own, so they are right under overlap and after preemption. Bans add
-inf rather than overwrite, so that a NaN from the model still reaches the sampler.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.plan import Plan, Sampling
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Rows
from vllm_rocm.worker.transfer import upload

_ALWAYS = 2**31 - 1
_ANY_TOKEN = -2
_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 128, 2**21  # bound the scratch memory of penalties


@dataclass(frozen=True)
class _Biases:
    """One entry for each bias. It applies while the output is shorter than `until`."""

    row: Tensor
    token: Tensor
    until: Tensor
    amount: Tensor


@dataclass(frozen=True)
class _Bans:
    """One entry for each bad sequence. Its last token is banned while the output ends in `lead`."""

    row: Tensor
    token: Tensor
    lead: Tensor  # [bans, longest], filled on the left with _ANY_TOKEN


@dataclass(frozen=True)
class _BatchRules:
    """The rules of one batch. It is reused for as long as the same sequences keep their rows."""

    biases: _Biases | None
    bans: _Bans | None
    allowed: tuple[Tensor, Tensor, Tensor] | None  # the rows that have a list; all (row, token)
    penalized: list[int]
    penalties: Tensor  # [penalized, (row, presence, frequency, repetition)]


class LogitRules:
    def __init__(self, tables: SlotTables) -> None:
        self._tables = tables
        self._by_slot: dict[int, Sampling] = {}
        self._batch: tuple[bytes, _BatchRules | None] = (b"", None)

    def update(self, plan: Plan) -> None:
        for slot in plan.releases:
            self._by_slot.pop(slot, None)
        for new in plan.admissions:
            self._by_slot.pop(new.slot, None)
            self._batch = (b"", None)
            if _has_rules(new.sampling):
                self._by_slot[new.slot] = new.sampling

    def apply(self, logits: Tensor, rows: Rows, slots: Tensor, lens: Tensor) -> Tensor:
        if not self._by_slot:
            return logits
        if self._batch[0] != (key := rows.slots.tobytes()):
            self._batch = (key, self._gather(rows, logits.device))
        if (rules := self._batch[1]) is None:
            return logits
        logits, prompt_lens = logits.float(), self._tables.prompt_lens[slots]
        if rules.allowed is not None:
            limited, row, token = rules.allowed
            kept = logits[row, token]
            logits[limited] -= math.inf
            logits[row, token] = kept
        if biases := rules.biases:
            active = (lens - prompt_lens)[biases.row] < biases.until
            _add(logits, biases.row, biases.token, biases.amount.where(active, 0.0))
        if bans := rules.bans:
            back = torch.arange(-bans.lead.shape[1], 0, device=logits.device)
            position = lens[bans.row, None] + back
            recent = self._tables.tokens[slots[bans.row, None], position.clamp(min=0)]
            matches = (recent == bans.lead) & (position >= prompt_lens[bans.row, None])
            active = (matches | (bans.lead == _ANY_TOKEN)).all(dim=1)
            _add(logits, bans.row, bans.token, torch.where(active, -math.inf, 0.0))
        if rules.penalized:
            longest = int(rows.max_lens[rules.penalized].max())
            at_once = max(1, min(_ROWS_AT_ONCE, _TOKENS_AT_ONCE // longest))
            for some in rules.penalties.split(at_once):
                row = some[:, 0].long()
                history = self._tables.tokens[slots[row], :longest]
                _penalize(logits, row, history, prompt_lens[row], lens[row], some[:, 1:])
        return logits

    def _gather(self, rows: Rows, device: torch.device) -> _BatchRules | None:
        slots = rows.slots.tolist()
        ruled = [
            (row, self._by_slot[slot]) for row, slot in enumerate(slots) if slot in self._by_slot
        ]
        if not ruled:
            return None
        penalties = [(row, *_penalties(s)) for row, s in ruled if _penalties(s) != (0, 0, 1)]
        return _BatchRules(
            biases=_gather_biases(ruled, device),
            bans=_gather_bans(ruled, device),
            allowed=_gather_allowed(ruled, device),
            penalized=[int(entry[0]) for entry in penalties],
            penalties=upload(np.array(penalties, np.float32), device),
        )


def _penalties(sampling: Sampling) -> tuple[float, float, float]:
    return sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty


def _has_rules(s: Sampling) -> bool:
    listed = s.logit_bias or s.allowed_token_ids or s.bad_sequences
    return bool(listed or s.min_tokens) or _penalties(s) != (0, 0, 1)


def _gather_biases(ruled: list[tuple[int, Sampling]], device: torch.device) -> _Biases | None:
    entries = [(row, token, _ALWAYS, bias) for row, s in ruled for token, bias in s.logit_bias]
    for row, s in ruled:
        entries += [(row, token, s.min_tokens, -math.inf) for token in s.ending_token_ids]
    if not entries:
        return None
    table = upload(np.array(entries, np.float64), device)
    return _Biases(table[:, 0].long(), table[:, 1].long(), table[:, 2].int(), table[:, 3].float())


def _gather_bans(ruled: list[tuple[int, Sampling]], device: torch.device) -> _Bans | None:
    bans = [(row, bad) for row, s in ruled for bad in s.bad_sequences]
    if not bans:
        return None
    longest = max(len(bad) for _, bad in bans)
    entries = [(row, *[_ANY_TOKEN] * (longest - len(bad)), *bad) for row, bad in bans]
    table = upload(np.array(entries), device)
    return _Bans(table[:, 0], table[:, -1], table[:, 1:-1])


def _gather_allowed(
    ruled: list[tuple[int, Sampling]], device: torch.device
) -> tuple[Tensor, Tensor, Tensor] | None:
    lists = {row: np.array(s.allowed_token_ids) for row, s in ruled if s.allowed_token_ids}
    if not lists:
        return None
    limited = np.array(list(lists))
    rows = np.repeat(limited, [len(tokens) for tokens in lists.values()])
    tokens = np.concatenate(list(lists.values()))
    return upload(limited, device), upload(rows, device), upload(tokens, device)


def _add(logits: Tensor, row: Tensor, token: Tensor, amount: Tensor) -> None:
    flat = logits.as_strided([(len(logits) - 1) * logits.stride(0) + logits.shape[1]], [1])
    flat.index_add_(0, row * logits.stride(0) + token, amount)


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
