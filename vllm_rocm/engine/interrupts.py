"""Keeps Ctrl-C from landing in the middle of the engine's bookkeeping."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


class _Deferral:
    """Stands in for the program's own handler of Ctrl-C."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler
        self.is_on = self.pressed = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.pressed = self.is_on and not self.pressed
        if not self.pressed:
            self.handler(number, frame)


_thread = threading.local()


@contextmanager
def watching_for_interrupts() -> Iterator[_Deferral | None]:
    """Around many `uninterrupted` blocks, it saves each a slow change of signal handler."""
    if (deferral := getattr(_thread, "deferral", None)) is not None:
        yield deferral
        return
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield None
        return
    try:
        _thread.deferral = deferral = _Deferral(handler)
        signal.signal(signal.SIGINT, deferral)
        yield deferral
    finally:
        _thread.deferral = None
        signal.signal(signal.SIGINT, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a Ctrl-C when the block ends. A second one does not wait."""
    with watching_for_interrupts() as deferral:
        if deferral is None or deferral.is_on:
            yield
            return
        try:
            deferral.is_on = True
            yield
        finally:
            deferral.is_on = False
            if deferral.pressed:
                deferral(signal.SIGINT, None)
