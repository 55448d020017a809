"""Where a sequence stands in its grammar, and which tokens may follow. llguidance does the work."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Endings:
    """EOS and stop tokens end only a complete output. Midway, a stop token is just text.

    Beams end on the device, which cannot tell the two apart, so there it is banned midway.
    """

    def __init__(
        self, vocab_size: int, eos_ids: Collection[int], stop_ids: Collection[int], *, beams: bool
    ) -> None:
        self.ids = frozenset((*eos_ids, *stop_ids))
        self.allowed_at_the_end = _mask_of(self.ids, vocab_size)
        self.possible_midway = ~_mask_of(self.ids if beams else eos_ids, vocab_size)


def _mask_of(tokens: Collection[int], vocab_size: int) -> NDArray[np.int32]:
    flags = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    flags[list(tokens)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


@dataclass
class Grammar:
    matcher: Any  # an LLMatcher
    threads: Any  # the LLExecutor that all of an engine's grammars share
    endings: Endings
    tokens_before_end: int  # what is left of min_tokens

    def copy(self) -> "Grammar":
        return replace(self, matcher=self.matcher.deep_copy())

    @property
    def may_end(self) -> bool:
        """It waits for `min_tokens`, unless the grammar allows nothing else."""
        matcher, has_waited = self.matcher, self.tokens_before_end <= 0
        return bool(matcher.is_stopped() or (has_waited and matcher.is_accepting()))

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)
        self.tokens_before_end -= 1

    def after(self, token: int) -> "Grammar | None":
        """A copy that has taken the token, if that is allowed."""
        if token in self.endings.ids and self.may_end:
            return self.copy()  # nothing that follows is kept
        if token < 0 or self.matcher.is_stopped() or not self.matcher.validate_tokens([token]):
            return None
        (following := self.copy()).advance(token)
        return following

    @staticmethod
    def masks_with_drafts(
        grammars: Sequence["Grammar"], drafts: Sequence[Sequence[int]]
    ) -> NDArray[np.int32]:
        """Each one's mask, then one after each of its drafts. Past a bad draft they are empty."""
        chain: list[Grammar | None] = []
        draft_rows = []
        for grammar, tokens in zip(grammars, drafts, strict=True):
            chain.append(grammar)
            for token in tokens:
                draft_rows.append(len(chain))
                chain.append(chain[-1] and chain[-1].after(token))
        found = Grammar.masks([each for each in chain if each is not None])
        if not draft_rows:
            return found
        bits = np.zeros((len(chain), found.shape[1]), np.int32)
        bits[[each is not None for each in chain]] = found
        # One that broke allows EOS. The next step meets the same error, and reports it.
        bits[[row for row in draft_rows if (each := chain[row]) and each.error]] = 0
        return bits

    @property
    def error(self) -> str | None:
        """Set once the grammar has hit a limit of llguidance's. It then allows only EOS."""
        return str(self.matcher.get_error()).partition("\n")[0] or None

    @staticmethod
    def masks(grammars: Sequence["Grammar"]) -> NDArray[np.int32]:
        """A bit for each token, made on several threads."""
        bits = np.empty((len(grammars), len(grammars[0].endings.possible_midway)), np.int32)
        rows = [(grammar.matcher, row) for row, grammar in enumerate(grammars)]
        grammars[0].threads.unsafe_compute_mask_ptr(
            rows, bits.ctypes.data, bits.strides[0], len(bits)
        )
        for row, grammar in zip(bits, grammars, strict=True):
            if grammar.may_end:
                row |= grammar.endings.allowed_at_the_end
            else:
                row &= grammar.endings.possible_midway
        return bits
