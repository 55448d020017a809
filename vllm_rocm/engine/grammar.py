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
