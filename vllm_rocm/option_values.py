"""Reads the values of engine options, mostly from a flag's text."""

import json
from collections.abc import Mapping
from fractions import Fraction
from typing import Any


def size(value: str) -> int:
    """An integer, with k, m, g for powers of 1000 and K, M, G for powers of 1024. auto is -1."""
    if value == "auto":
        return -1
    units = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
    if value[-1:] not in units:
        return int(value)
    return int(Fraction(str(float(value[:-1]))) * units[value[-1]])  # 4.1m is 4099999 in floats


def json_object(value: str) -> Any:
    return json.loads(value)


def integers(value: str) -> list[int]:
    return [int(word) for word in value.strip("[]").split(",")]


def literal(value: str) -> Any:
    """JSON, Python's True or False, or else the text itself."""
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return value


def image_limit(limits: Mapping[str, Any] | None) -> int:
    limit = (limits or {}).get("image")
    count = limit.get("count") if isinstance(limit, Mapping) else limit
    return 999 if count is None else int(count)  # as in vLLM
