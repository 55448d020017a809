"""The progress bar of an offline call."""

import time
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

from vllm_rocm.engine.stats import Stats

_REFRESH_SECONDS = 0.5


class Progress:
    def __init__(self, use_tqdm: bool | Callable[..., Any], total: int, stats: Stats) -> None:
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        self._bar = (
            make_bar(total=total, desc="Processed prompts", dynamic_ncols=True)
            if use_tqdm
            else None
        )
        self._stats, self._before = stats, (stats.prompt_tokens, stats.generation_tokens)
        self._started = self._shown = time.monotonic()

    def advance(self, finished: int) -> None:
        """The speeds move while long requests run, not only when one ends."""
        now = time.monotonic()
        due = now - self._shown >= _REFRESH_SECONDS
        if self._bar is None or not (finished or due):
            return
        read = (self._stats.prompt_tokens - self._before[0]) / (now - self._started)
        written = (self._stats.generation_tokens - self._before[1]) / (now - self._started)
        self._bar.set_postfix_str(
            f"input {read:.1f} toks/s, output {written:.1f} toks/s", refresh=due
        )
        self._bar.update(finished)
        if due:
            self._shown = now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
