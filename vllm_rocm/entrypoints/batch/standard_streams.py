"""Results that share standard output or standard error with whatever else is printed."""

import fcntl
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

STDOUT, STDERR = 1, 2
_END = b"\0end of the log\n"


def leading_to(path: Path) -> list[int]:
    """The descriptors that lead where `path` does."""
    found = []
    for descriptor in (STDOUT, STDERR):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                found.append(descriptor)
    return found


@contextmanager
def taken_over(descriptors: list[int]) -> Iterator[Callable[[bytes], None]]:
    """Gives a function that writes a line to them, into which nothing else can cut.

    Meanwhile, what this process and its children print goes to standard error. If that is among
    the descriptors, it gets there through the same function, a line at a time.
    """
    # Opened by name, the file would get a second offset, and the two would overwrite each other.
    with open(os.dup(descriptors[0]), "ab") as stream:
        flags = fcntl.fcntl(stream, fcntl.F_GETFL)
        fcntl.fcntl(stream, fcntl.F_SETFL, (flags | os.O_APPEND) & ~os.O_NONBLOCK)
        writing = threading.Lock()

        def write(line: bytes) -> None:
            with writing:
                stream.write(line)
                stream.flush()

        with _log_through(write) if STDERR in descriptors else nullcontext(STDERR) as log:
            _redirect(descriptors, log)
            try:
                yield write
            finally:
                _redirect(descriptors, stream.fileno())


def _redirect(descriptors: list[int], target: int) -> None:
    for buffered in (sys.stdout, sys.stderr):
        buffered.flush()
    for descriptor in descriptors:
        os.dup2(target, descriptor)


@contextmanager
def _log_through(write: Callable[[bytes], None]) -> Iterator[int]:
    """Gives a descriptor. Ray's processes hold it for longer than we do, so its end is marked."""
    (source, sink), ended = os.pipe(), threading.Event()

    def relay() -> None:
        with open(source, "rb") as lines:
            for line in lines:
                if text := line.removesuffix(_END):
                    with suppress(OSError, ValueError):  # the stream has closed
                        write(text.removesuffix(b"\n") + b"\n")
                if text != line:
                    ended.set()

    threading.Thread(target=relay, daemon=True).start()
    try:
        yield sink
    finally:
        os.write(sink, _END)
        os.close(sink)
        ended.wait()
