"""The file that results go to. A kill at any moment leaves every line that was kept."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from vllm_rocm.entrypoints.batch import standard_streams
from vllm_rocm.logger import logger


class OutputFile:
    def __init__(self, path: Path, closing: ExitStack) -> None:
        self.path, self._closing = path, closing
        shared = standard_streams.leading_to(path)
        self.is_shared, self.holds_the_log = bool(shared), standard_streams.STDERR in shared
        self._file: BinaryIO | None = None  # a pipe or a terminal is only written to
        if path.is_file() or not path.exists():
            self._adopt(path.open("a+b"), path)
        self.write: Callable[[bytes], None]
        if shared:
            self.write = closing.enter_context(standard_streams.taken_over(shared))
        else:
            self.write = partial(_write, self._file or closing.enter_context(path.open("ab")))

    def lines(self) -> Iterable[bytes]:
        if not self._file:
            return ()
        self._file.seek(0)
        return self._file

    def cut_off(self, size: int) -> None:
        """Removes so many bytes from the end."""
        if self._file:
            self._file.truncate(self._file.seek(-size, os.SEEK_END))

    def keep_only(self, kept: bytes) -> bool:
        """The lines whose byte is 1. False if the file cannot be replaced, and so is as it was."""
        if self.is_shared:  # others would go on writing to the file that was replaced
            return False
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.tmp")
        try:
            draft.unlink(missing_ok=True)  # a kill left it
            with ExitStack() as unless_done:
                copy = unless_done.enter_context(draft.open("x+b"))
                unless_done.callback(draft.unlink, missing_ok=True)
                _lock(copy, draft)
                shutil.copymode(target, draft)
                copy.writelines(line for line, keep in zip(self.lines(), kept, strict=True) if keep)
                _sync(copy)
                draft.replace(target)
                unless_done.pop_all()
        except OSError as error:  # such as a file that is mounted into a container on its own
            logger.warning("The old errors stay in %s: %s", self.path, error)
            return False
        self._adopt(copy, target)
        self.write = partial(_write, copy)
        return True

    def _adopt(self, file: BinaryIO, path: Path) -> None:
        self._file = self._closing.enter_context(file)
        _lock(file, path)
        self._closing.callback(_sync, file)


@contextmanager
def open_output(path: Path) -> Iterator[OutputFile]:
    with ExitStack() as closing:
        yield OutputFile(path, closing)


def _lock(file: BinaryIO, path: Path) -> None:
    taken = ValueError(f"Another run is writing {path}")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise taken from None
    except OSError:
        return  # a file system without locks
    if not os.path.samestat(path.stat(), os.fstat(file.fileno())):  # it has just replaced it
        raise taken


def _write(file: BinaryIO, line: bytes) -> None:
    file.write(line)
    file.flush()


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
