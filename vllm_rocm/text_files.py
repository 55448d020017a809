"""Turns a user's file or body into text. `json.detect_encoding` reads the byte order mark."""

import codecs
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MARK_STRAY_BYTES = "vllm_rocm.mark_stray_bytes"
codecs.register_error(_MARK_STRAY_BYTES, lambda error: ("\udc80", getattr(error, "end", 0)))


def decode(name: str | Path, data: bytes) -> str:
    try:
        text = data.decode(_encoding_of(data))
    except UnicodeDecodeError as error:
        kind = error.encoding.upper().removesuffix("-SIG")
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise ValueError(f"{name}, line {line}: not {kind} text, at byte {error.start}") from None
    _refuse_binary(name, text)
    return text


def read_text(name: str | Path) -> str:
    """`-` is standard input."""
    return decode(name, sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes())


def read_lines(name: str) -> list[str]:
    """Those that are not blank. Unlike str.splitlines, it leaves U+2028 and the like alone."""
    return [line for line in re.split(r"\r\n|\r|\n", read_text(name)) if line.strip()]


def read_any_json(path: str | Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} holds JSON that is nested too deeply") from None


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_any_json(path), dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def stream_lines(path: Path) -> Iterator[str]:
    """A stray byte becomes a lone surrogate, and so spoils only its own line."""
    with path.open("rb") as file:
        encoding = _encoding_of(start := file.read(64))
    _refuse_binary(path, start.decode(encoding, _MARK_STRAY_BYTES))
    with path.open(encoding=encoding, errors=_MARK_STRAY_BYTES) as lines:
        yield from lines


def _encoding_of(start: bytes) -> str:
    """A byte order that no mark gives is a guess. Such text is refused, for its NUL bytes."""
    return "utf-8" if (name := json.detect_encoding(start)).endswith(("-le", "-be")) else name


def _refuse_binary(name: str | Path, text: str) -> None:
    if "\0" in text:
        raise ValueError(
            f"{name} holds NUL bytes, so it is not text in UTF-8, or in UTF-16 with a mark"
        )
