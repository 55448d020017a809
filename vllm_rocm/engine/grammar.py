"""Where a sequence stands in its grammar, and which tokens may follow. llguidance does the work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass
class Grammar:
    _matcher: Any  # an LLMatcher
    _threads: Any  # the LLExecutor that all of an engine's grammars share
    _vocab_size: int
    _eos_ids: Sequence[int]
    _tokens_before_eos: int = 0

    def copy(self, min_tokens: int | None = None) -> "Grammar":
        """EOS waits for `min_tokens`, unless the grammar allows nothing else."""
        wait = self._tokens_before_eos if min_tokens is None else min_tokens
        return replace(self, _matcher=self._matcher.deep_copy(), _tokens_before_eos=wait)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._tokens_before_eos -= 1

    def after(self, token: int) -> "Grammar | None":
        """A copy that has taken the token, if that is allowed."""
        if token < 0 or self._matcher.is_stopped() or not self._matcher.validate_tokens([token]):
            return None
        (following := self.copy()).advance(token)
        return following

    @staticmethod
    def masks_with_drafts(
        grammars: Sequence["Grammar"], drafts: Sequence[Sequence[int]]
    ) -> NDArray[np.int32]:
        """Each one's mask, then one after each of its drafts. Past a bad draft they are empty."""
        chain: list[Grammar | None] = []
        later = []
        for grammar, tokens in zip(grammars, drafts, strict=True):
            chain.append(grammar)
            for token in tokens:
                later.append(len(chain))
                chain.append(chain[-1] and chain[-1].after(token))
        found = Grammar.masks([each for each in chain if each is not None])
        if not later:
            return found
        bits = np.zeros((len(chain), found.shape[1]), np.int32)
        bits[[each is not None for each in chain]] = found
        # One that broke allows EOS. The next step meets the same error, and reports it.
        bits[[row for row in later if (each := chain[row]) and each.error]] = 0
        return bits

    @property
    def error(self) -> str | None:
        """Set once the grammar has hit a limit of llguidance's. It then allows only EOS."""
        return str(self._matcher.get_error()).partition("\n")[0] or None

    @staticmethod
    def masks(grammars: Sequence["Grammar"]) -> NDArray[np.int32]:
        """A bit for each token, made on several threads."""
        bits = np.empty((len(grammars), -(-grammars[0]._vocab_size // 32)), np.int32)
        rows = [(grammar._matcher, row) for row, grammar in enumerate(grammars)]
        grammars[0]._threads.unsafe_compute_mask_ptr(
            rows, bits.ctypes.data, bits.strides[0], len(bits)
        )
        for row, grammar in zip(bits.view(np.uint8), grammars, strict=True):
            if grammar._tokens_before_eos > 0 and not grammar._matcher.is_stopped():
                for token in grammar._eos_ids:
                    row[token // 8] &= 0xFF ^ 1 << token % 8
        return bits
