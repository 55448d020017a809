"""Where a sequence stands in its grammar, and which tokens may follow. llguidance does the work."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Grammar:
    def __init__(self, matcher: Any, threads: Any, vocab_size: int) -> None:
        """An LLMatcher, and the LLExecutor that all of an engine's grammars share."""
        self._matcher, self._threads, self._vocab_size = matcher, threads, vocab_size

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._threads, self._vocab_size)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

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
        return bits
