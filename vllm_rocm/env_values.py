"""Reads the values of environment variables. Each function raises ValueError for a bad one."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from vllm_rocm import checks
from vllm_rocm.logger import warn_once

_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}
# What Kubernetes sets in every pod for a service whose name begins with vllm.
_OF_A_SERVICE = re.compile(r"_(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_\d+_\w+)$")


def warn_of_others(given: Iterable[str], known: Collection[str]) -> None:
    """In one line, since a recipe sets many."""
    others = sorted(n for n in given if n.startswith("VLLM_") and n not in known)
    if others := [name for name in others if not _OF_A_SERVICE.search(name)]:
        hints = "".join(checks.suggestion(name, known) for name in others)
        warn_once(f"These variables have no effect in vllm_rocm: {', '.join(others)}.{hints}")


def boolean(value: str) -> bool:
    if value.lower() not in _BOOLEANS:
        raise ValueError("expected 1 or 0")
    return _BOOLEANS[value.lower()]


def choice(*choices: str) -> Callable[[str], str]:
    def parse(value: str) -> str:
        for each in choices:
            if each.lower() == value.lower():
                return each
        raise ValueError("expected one of " + ", ".join(choices))

    return parse


def gibibytes(value: str) -> float:
    return checks.positive("the size in GiB", float(value), 2**20)


def seconds(value: str) -> float:
    return checks.positive("the time in seconds", float(value), 10**6)


def count(value: str) -> int:
    return checks.integer("the count", int(value), 1)


def path(value: str) -> Path:
    return Path(os.path.expanduser(value))


def archs(value: str) -> tuple[str, ...]:
    names = tuple(value.replace(";", " ").replace(",", " ").split())
    if not all(re.fullmatch(r"gfx[\w:+-]+", name) for name in names):
        raise ValueError("expected targets like gfx942;gfx1100")
    return names
