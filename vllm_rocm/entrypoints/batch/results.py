"""A batch's output, to which a later run can add."""

import fcntl
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

FORMAT_VERSION = 1
_START = b'{"id":"batch_req_'
_ID = re.compile(re.escape(_START) + rb'(\d{1,18})_([0-9a-f]{16})"')
_PART_OF_ID = re.compile(re.escape(_START) + rb"\d+(_[0-9a-f]{0,16})?")
_SUCCEEDED, _FAILED = 1, 2


class Result(NamedTuple):
    number: int  # of its line in the input
    text: str
    error: str | None


class Results:
    def __init__(self, file: BinaryIO, digests: Sequence[int]) -> None:
        self._file, self._digests = file, digests
        self.done = bytearray(len(digests))  # by line number
        self.first_error: str | None = None

    @property
    def count(self) -> int:
        return len(self.done) - self.done.count(0)

    @property
    def failures(self) -> int:
        return self.done.count(_FAILED)

    def add(self, result: Result) -> bool:
        """False if its line has one already: Ray may run a task twice."""
        if self.done[result.number]:
            return False
        self._file.write(result.text.encode() + b"\n")
        self._file.flush()
        self._note(result.number, result.error)
        return True

    def resume(self, path: Path) -> None:
        """Takes in what is there. Only a last line that a kill cut short is ever removed."""
        self._file.seek(whole := 0)
        for place, line in enumerate(self._file, 1):
            number, result = self._number_in(line), dict[str, Any]()
            is_cut = not line.endswith(b"\n")
            if is_cut and (number or _START.startswith(line) or _PART_OF_ID.fullmatch(line)):
                break
            with suppress(ValueError):
                result = json.loads(line) if number else {}
            if result.get("format_version") != FORMAT_VERSION:
                raise ValueError(
                    f"{path} exists, and its line {place} is no result for this input and model. "
                    "Name another output file, or remove that one."
                )
            self._note(number, result["error"] and result["error"]["message"])
            whole += len(line)
        self._file.truncate(whole)

    def _number_in(self, line: bytes) -> int:
        """0 unless it begins with the id of one of the input's lines."""
        if (found := _ID.match(line)) and (number := int(found[1])) < len(self._digests):
            return number if self._digests[number] == int(found[2], 16) else 0
        return 0

    def _note(self, number: int, error: str | None) -> None:
        self.done[number] = _FAILED if error else _SUCCEEDED
        self.first_error = self.first_error or error


@contextmanager
def open_results(path: Path, digests: Sequence[int]) -> Iterator[Results]:
    resumes = path.is_file() or not path.exists()  # a pipe or a terminal is only written to
    with path.open("a+b" if resumes else "ab") as file:
        results = Results(file, digests)
        if resumes:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"Another run is writing {path}") from None
            except OSError:
                pass  # a file system without locks
            results.resume(path)
        yield results
        if resumes:
            os.fsync(file.fileno())
