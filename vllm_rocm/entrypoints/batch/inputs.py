"""A batch's input, read a line at a time. A few bytes a line are all that is kept of it."""

import codecs
import hashlib
import os
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vllm_rocm import checks
from vllm_rocm.entrypoints.openai import protocol
from vllm_rocm.text.files import encoding_of

# A stray byte becomes a lone surrogate, which spoils only its own line.
_SPOIL = "vllm_rocm.spoil"
codecs.register_error(_SPOIL, lambda error: ("\udc80", getattr(error, "end", 0)))
_ID_HASH_BYTES = 16


class Line(NamedTuple):
    number: int
    text: str
    digest: int  # of the model's name and the text; never 0
    repeats: int = 0  # the number of an earlier line with the same custom_id

    @property
    def result_id(self) -> str:
        return f"batch_req_{self.number}_{self.digest:016x}"


class Input:
    def __init__(self, path: Path, model: str) -> None:
        if not path.is_file():
            raise ValueError(f"The input {path} is not a file")
        self._path, self._model = path.absolute(), os.path.normpath(model)
        self.digests, self.count = array("Q", [0]), 0  # by line number; 0 for a blank line
        numbers, hashes = array("Q"), bytearray()
        for line in self._read():
            if not self.count and line.text.startswith("["):
                raise ValueError(f"{path} holds a JSON list. A batch has one object on each line.")
            self.digests.extend([0] * (line.number - len(self.digests)) + [line.digest])
            self.count += 1
            with suppress(ValueError):
                name = custom_id_of(protocol.loads(line.text)).encode()
                hashes += hashlib.blake2b(name, digest_size=_ID_HASH_BYTES).digest()
                numbers.append(line.number)
        keys = np.frombuffer(hashes, f"V{_ID_HASH_BYTES}")
        _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
        repeated = np.flatnonzero(firsts[kinds] != np.arange(len(keys)))
        self._repeats = {numbers[at]: numbers[firsts[kinds[at]]] for at in repeated}

    def lines_without(self, done: bytes) -> Iterator[Line]:
        """Those whose byte in `done` is 0."""
        for line in self._read():
            if line.number >= len(self.digests) or self.digests[line.number] != line.digest:
                raise ValueError(f"Line {line.number} of {self._path} changed during the run")
            if not done[line.number]:
                yield line._replace(repeats=self._repeats.get(line.number, 0))

    def _read(self) -> Iterator[Line]:
        with self._path.open("rb") as file:
            encoding = encoding_of(start := file.read(64))
        if encoding != "utf-16" and b"\0" in start:
            raise ValueError(f"{self._path} holds NUL bytes, so it is not text. Save it as UTF-8.")
        with self._path.open(encoding=encoding, errors=_SPOIL) as lines:
            for number, line in enumerate(lines, 1):
                if text := line.strip().removeprefix("\ufeff"):  # joined files keep each BOM
                    named = f"{self._model}\n{text}".encode(errors="surrogatepass")
                    digest = int.from_bytes(hashlib.sha256(named).digest()[:8], "big")
                    yield Line(number, text, digest or 1)


def custom_id_of(fields: protocol.Json) -> str:
    return checks.text("custom_id", fields.get("custom_id"))
