"""Reads text files as editors and shells save them."""

import codecs
import re
import sys
from pathlib import Path


def encoding_of(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_text(name: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark. `-` is standard input."""
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{name} holds NUL bytes, so it is not text. Save the file as UTF-8.")
    return text


def read_lines(name: str) -> list[str]:
    """Those that are not blank. Unlike str.splitlines, it leaves U+2028 and the like alone."""
    return [line for line in re.split(r"\r\n|\r|\n", read_text(name)) if line.strip()]
