"""Keeps Python's collector off the objects that were there before a call."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def frozen_heap() -> Iterator[None]:
    """A full collection walks all of torch and transformers, and idles a GPU for many steps."""
    if gc.get_freeze_count():  # the program, or another thread's call, has seen to it
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
