"""Finds out, at the next start, which kernel took the process down.

A GPU fault on AMD aborts the process, and nothing can catch that. So the kernel on trial is named
in a note first, and Python's fault handler adds to the note if a fatal signal comes. A kill from
outside adds nothing, and so condemns nothing.
"""

import faulthandler
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FATAL = "Fatal Python error"
_ABANDONED_SECONDS = 24 * 3600  # a younger note may belong to a job that is still checking


@contextmanager
def on_trial(verdict_file: Path, site: str, kernel: str) -> Iterator[None]:
    path = verdict_file.with_suffix(f".{uuid.uuid4().hex}.trial")
    was_enabled = faulthandler.is_enabled()
    path.parent.mkdir(parents=True, exist_ok=True)  # another job may have cleared it
    with path.open("w") as note:
        print(site, kernel, sep="\n", file=note, flush=True)
        faulthandler.enable(note)
        try:
            yield
        finally:
            faulthandler.disable()
            if was_enabled and sys.__stderr__:
                faulthandler.enable(sys.__stderr__)
            path.unlink(missing_ok=True)


def collect(verdict_file: Path) -> Iterator[tuple[str, str, str]]:
    """The site, kernel and cause of each crash that has left a note. Each is given once."""
    for path in verdict_file.parent.glob(f"{verdict_file.stem}.*.trial"):
        with suppress(OSError):  # another job may be at the same note
            lines = path.read_text(errors="replace").splitlines()
            cause = next((line for line in lines[2:] if line.startswith(_FATAL)), None)
            if cause:
                yield lines[0], lines[1], cause.removeprefix(f"{_FATAL}: ")
            if cause or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
