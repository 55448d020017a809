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

from vllm_rocm.tuning.verdicts import CRASHED, Verdict, VerdictFile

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


def record_crashes(file: VerdictFile) -> None:
    """Turns the note of each crash into a verdict."""
    for path in file.path.parent.glob(f"{file.path.stem}.*.trial"):
        with suppress(OSError):  # another job may be at the same note
            lines = path.read_text(errors="replace").splitlines()
            if cause := next((line for line in lines[2:] if line.startswith(_FATAL)), None):
                detail = cause.removeprefix(f"{_FATAL}: ")
                file.record(lines[0], lines[1], Verdict(CRASHED, detail=detail))
                file.save({})  # at once: the next kernel may crash too
                file.changed = True
            if cause or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
