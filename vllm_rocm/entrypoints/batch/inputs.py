"""A batch's input, read a line at a time. A few bytes a line are all that is kept of it."""

import hashlib
import os
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols import wire
from vllm_rocm.text_files import stream_lines

_ID_HASH_BYTES = 16


class Line(NamedTuple):
    number: int
    text: str
    digest: int  # of the model's name and the text; never 0
    repeats: int = 0  # the number of another line with the same custom_id

    @property
    def result_id(self) -> str:
        return f"batch_req_{self.number}_{self.digest:016x}"

    @property
    def custom_id(self) -> str | None:
        with suppress(ValueError):
            return custom_id_of(wire.loads(self.text))
        return None


class Input:
    def __init__(self, path: Path, model: str) -> None:
        if not path.is_file():
            raise ValueError(f"The input {path} is not a file")
        self._path, self.model = path.absolute(), os.path.normpath(model)
        self.digests, self.count = array("Q", [0]), 0  # by line number; 0 for a blank line
        numbers, hashes = array("Q"), bytearray()
        for line in self._read(self.model):
            if not self.count and line.text.startswith("["):
                raise ValueError(f"{path} holds a JSON list. A batch has one object on each line.")
            self.digests.extend([0] * (line.number - len(self.digests)) + [line.digest])
            self.count += 1
            if (name := line.custom_id) is not None:
                hashes += hashlib.blake2b(name.encode(), digest_size=_ID_HASH_BYTES).digest()
                numbers.append(line.number)
        keys = np.frombuffer(hashes, f"V{_ID_HASH_BYTES}")
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        repeated = np.flatnonzero(firsts[groups] != np.arange(len(keys)))
        self._repeats = {numbers[at]: numbers[firsts[groups[at]]] for at in repeated}
        self._indexes: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # by the model's name

    def find(self, digest: int, model: str) -> int:
        """The number of the first line that has this digest under that name of the model, or 0.

        A result's own line number will not do: mending one line can move all that follow.
        """
        if model not in self._indexes:
            digests = np.array(self.digests)
            if model != self.model:
                for line in self._read(model):
                    digests[line.number] = line.digest
            self._indexes[model] = np.unique(digests, return_index=True)
        ordered, numbers = self._indexes[model]
        at = ordered.searchsorted(np.uint64(digest))
        return int(numbers[at]) if at < len(ordered) and int(ordered[at]) == digest else 0

    def custom_ids(self) -> Iterator[str | None]:
        return (line.custom_id for line in self._read(self.model))

    def lines_without(self, done: bytes) -> Iterator[Line]:
        """Those whose byte in `done` is 0."""
        # A custom_id belongs to the line that has a result, even if a mended one now comes first.
        owners = {first: number for number, first in self._repeats.items() if done[number]}
        for line in self._read(self.model):
            if line.number >= len(self.digests) or self.digests[line.number] != line.digest:
                raise ValueError(f"Line {line.number} of {self._path} changed during the run")
            if not done[line.number]:
                first = self._repeats.get(line.number, line.number)
                owner = owners.get(first, first)
                yield line._replace(repeats=0 if owner == line.number else owner)

    def _read(self, model: str) -> Iterator[Line]:
        for number, line in enumerate(stream_lines(self._path), 1):
            if text := line.strip().removeprefix("\ufeff"):  # joined files keep each BOM
                named = f"{model}\n{text}".encode(errors="surrogatepass")
                digest = int.from_bytes(hashlib.sha256(named).digest()[:8], "big")
                yield Line(number, text, digest or 1)


def custom_id_of(fields: wire.Json) -> str:
    return checks.text("custom_id", fields.get("custom_id"))
