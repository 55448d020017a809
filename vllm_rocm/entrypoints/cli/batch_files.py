"""A batch's input, read a line at a time, and its output, to which a later run can add."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from vllm_rocm.entrypoints.cli.text_files import encoding_of

FORMAT_VERSION = 1
_RESULT_START = b'{"id":"batch_req_'


class Line(NamedTuple):
    number: int
    text: str
    result_id: str  # names the model, the line's place and its text


def input_lines(path: Path, model: str) -> Iterator[Line]:
    """Those that are not blank. Only a newline ends one, and a stray byte spoils only its own."""
    if not path.is_file():
        raise ValueError(f"The input {path} is not a file")
    with path.open("rb") as file:
        encoding = encoding_of(start := file.read(64))
    if encoding != "utf-16" and b"\0" in start:
        raise ValueError(f"{path} holds NUL bytes, so it is not text. Save the file as UTF-8.")
    errors = "surrogatepass" if encoding == "utf-16" else "surrogateescape"
    with path.open(encoding=encoding, errors=errors, newline="\n") as lines:
        for number, line in enumerate(lines, 1):
            if text := line.strip().removeprefix("\ufeff"):  # files that were joined keep each BOM
                digest = hashlib.sha256(f"{model}\n{text}".encode(errors="surrogatepass"))
                yield Line(number, text, f"batch_req_{number}_{digest.hexdigest()[:16]}")


class Results:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.failed_by_id: dict[str, bool] = {}

    def add(self, result_id: str, custom_id: str | None, response: Any, error: Any) -> None:
        fields = {"id": result_id, "custom_id": custom_id, "response": response, "error": error}
        line = json.dumps(fields | {"format_version": FORMAT_VERSION}, separators=(",", ":"))
        self._file.write(line.encode() + b"\n")
        self._file.flush()
        self.failed_by_id[result_id] = error is not None

    def resume(self, path: Path, expected: set[str]) -> None:
        """Takes in what is there. Only a last line that a kill cut short is ever removed."""
        self._file.seek(whole := 0)
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _RESULT_START.startswith(line[: len(_RESULT_START)]):
                break
            result = None
            with suppress(ValueError):
                result = json.loads(line) if line.startswith(_RESULT_START) else None
            if not (
                result
                and result["id"] in expected
                and result.get("format_version") == FORMAT_VERSION
            ):
                raise ValueError(
                    f"{path} exists, and its line {number} is no result for this input and model. "
                    "Name another output file, or remove that one."
                )
            self.failed_by_id[result["id"]] = result.get("error") is not None
            whole += len(line)
        self._file.truncate(whole)


@contextmanager
def open_results(path: Path, expected: set[str]) -> Iterator[Results]:
    resumes = path.is_file() or not path.exists()  # a pipe or a terminal is only written to
    with path.open("a+b" if resumes else "ab") as file:
        results = Results(file)
        if resumes:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"Another run is writing {path}") from None
            except OSError:
                pass  # a file system without locks
            results.resume(path, expected)
        yield results
        if resumes:
            os.fsync(file.fileno())
