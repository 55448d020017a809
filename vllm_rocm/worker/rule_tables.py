"""A request's biases and bans as tables of integers, and what each kind does to the logits.

A table is int32 [fields, entries], and entries of zeros change nothing, so they can pad it. Bans
add -inf rather than overwrite, so that a NaN from the model still reaches the sampler.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.plan import Sampling
from vllm_rocm.worker.step_layout import Ints

_DENSE_SHARE = 16  # past 1/16 of the vocabulary, a pass over all of it is quicker than a list


class Outputs(NamedTuple):
    """What some rows of a step have generated."""

    rows: Tensor  # of the logits
    counts: Tensor  # of the tokens after the prompt
    latest: Tensor | None  # the token so many places back, or -1 for one of the prompt


# The tensor has a table for each row, or one for all of them.
Effect = Callable[[Tensor, Outputs, Tensor], None]


@dataclass(frozen=True, eq=False)
class RuleTable:
    effect: Effect
    values: Ints
    cost: int  # for each row, in entries' worth of scratch memory
    reach: int = 0  # columns of `Outputs.latest` that it reads


def rule_tables(sampling: Sampling, vocab_size: int) -> list[RuleTable]:
    tables, most_listed = [], vocab_size // _DENSE_SHARE
    biases, allowed = _biases(sampling), np.array(sampling.allowed_token_ids, np.int32)
    if biases.shape[1] + len(allowed) > most_listed:
        tables.append(RuleTable(_bias_all, _spread(biases, allowed, vocab_size), vocab_size // 4))
    else:
        tables.append(RuleTable(_bias_listed, biases, biases.shape[1]))
        tables.append(RuleTable(_allow_listed, allowed[None] + 1, vocab_size // 8))
    words = _words(sampling.bad_sequences)
    longest = max(map(len, sampling.bad_sequences), default=0)
    tables.append(RuleTable(_ban_word_ends, words, words.shape[1], reach=longest))
    return [table for table in tables if table.values.size]


def _biases(sampling: Sampling) -> Ints:
    """A token, the bits of its bias, and the length of output below which it is banned."""
    entries = [(token, bias, 0) for token, bias in sampling.logit_bias]
    entries += [(token, 0.0, sampling.min_tokens) for token in sampling.ending_token_ids]
    return np.array(entries, "i4,f4,i4").view(np.int32).reshape(-1, 3).T


def _spread(biases: Ints, allowed: Ints, vocab_size: int) -> Ints:
    """The last two fields of `_biases`, for every token in order."""
    (tokens, bits, banned_below), table = biases, np.zeros((2, vocab_size), np.int32)
    amounts = table[0].view(np.float32)
    if len(allowed):
        amounts[:] = -math.inf
        amounts[allowed] = 0
    np.add.at(amounts, tokens, bits.view(np.float32))
    np.maximum.at(table[1], tokens, banned_below)
    return table


def _words(words: tuple[tuple[int, ...], ...]) -> Ints:
    """An entry for each token of each word. `_ban_word_ends` names the fields."""
    lens = np.array([len(word) for word in words], np.int32)
    tokens = np.fromiter(itertools.chain.from_iterable(words), np.int32)
    ends = (lens.cumsum() - 1).repeat(lens)
    distances = ends - np.arange(len(ends))
    return np.array([tokens, distances, ends, distances == 0], np.int32)


def _bias_listed(logits: Tensor, outputs: Outputs, table: Tensor) -> None:
    _add(logits, outputs.rows, table[:, 0], _amounts(outputs, table[:, 1], table[:, 2]))


def _bias_all(logits: Tensor, outputs: Outputs, table: Tensor) -> None:
    logits.index_add_(0, outputs.rows, _amounts(outputs, table[:, 0], table[:, 1]))


def _amounts(outputs: Outputs, bits: Tensor, banned_below: Tensor) -> Tensor:
    return bits.view(torch.float32).where(outputs.counts[:, None] >= banned_below, -math.inf)


def _allow_listed(logits: Tensor, outputs: Outputs, table: Tensor) -> None:
    """The table holds each token plus 1, which leaves column 0 to the padding."""
    amounts = logits.new_full((len(outputs.rows), 1 + logits.shape[1]), -math.inf)
    amounts.scatter_(1, table[:, 0].long().expand(len(amounts), -1), 0.0)
    logits.index_add_(0, outputs.rows, amounts[:, 1:])


def _ban_word_ends(logits: Tensor, outputs: Outputs, table: Tensor) -> None:
    """A word's last token is banned if the output ends in all of its others."""
    assert outputs.latest is not None
    token, distance, last, is_last = table.unbind(dim=1)
    found = outputs.latest.gather(1, distance.long().expand(len(outputs.rows), -1))
    missed = ((found != token) & (distance > 0)).int()
    misses = torch.zeros_like(missed).scatter_add_(1, last.long().expand_as(missed), missed)
    _add(logits, outputs.rows, token, bans(is_last == 1).where(misses == 0, 0.0))


def bans(banned: Tensor) -> Tensor:
    return torch.zeros_like(banned, dtype=torch.float32).masked_fill_(banned, -math.inf)


def _add(logits: Tensor, rows: Tensor, tokens: Tensor, amounts: Tensor) -> None:
    flat = logits.as_strided([(len(logits) - 1) * logits.stride(0) + logits.shape[1]], [1])
    flat.index_add_(0, (rows[:, None] * logits.stride(0) + tokens).flatten(), amounts.flatten())
