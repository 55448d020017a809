"""Puts off Python's full garbage collections until a call has ended."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30
_YOUNG_OBJECTS = 20_000  # more than a step makes and frees again, so that steps alone start none


@contextmanager
def no_full_collections() -> Iterator[None]:
    """One walks all of torch and transformers, and leaves a GPU idle for many steps."""
    young, middle, oldest = gc.get_threshold()
    if oldest == _NEVER:  # another thread's call has seen to it
        yield
        return
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), middle, _NEVER)  # 0 means off
    try:
        yield
    finally:
        gc.set_threshold(young, middle, oldest)
