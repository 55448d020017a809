"""Keeps Ctrl-C from landing in the middle of the engine's bookkeeping."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a Ctrl-C when the block ends. A second one does not wait."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pressed = False

    def defer(number: int, frame: FrameType | None) -> None:
        nonlocal pressed
        if pressed:
            pressed = False
            handler(number, frame)
        else:
            pressed = True

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            handler(signal.SIGINT, None)
