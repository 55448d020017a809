"""Puts off Python's full garbage collections until a call has ended."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30


@contextmanager
def no_full_collections() -> Iterator[None]:
    """One walks all of torch and transformers, and leaves a GPU idle for many steps."""
    young, middle, oldest = gc.get_threshold()
    if oldest == _NEVER:  # another thread's call has seen to it
        yield
        return
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, oldest)
