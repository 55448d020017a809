"""Checks of what callers pass in. Each failure is a ValueError that names the field."""

import difflib
import math
import reprlib
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from vllm_rocm.logger import warn_once


def invalid(name: str, expected: str, value: object) -> ValueError:
    return ValueError(f"{name} must be {expected}, got {reprlib.repr(value)}")


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    # The plain type is tried first, for a check against an abstract class is slow.
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise invalid(name, "an integer", value)
    if not low <= int(value) <= high:
        raise invalid(name, f"at least {low}" if high == math.inf else f"in [{low}, {high}]", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float, *, above_low: bool = False) -> float:
    is_real = type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))
    if not (is_real and low <= value <= high) or (above_low and value == low):
        raise invalid(name, f"a number in {'(' if above_low else '['}{low:g}, {high:g}]", value)
    return float(value)


def positive(name: str, value: Any, high: float = math.inf) -> float:
    return number(name, value, 0, high, above_low=True)


def even(name: str, value: Any, low: int) -> None:
    if integer(name, value, low) % 2:
        raise invalid(name, "even", value)


def boolean(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise invalid(name, "True or False", value)
    return bool(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise invalid(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds a lone surrogate at character {error.start}") from None
    return str.__str__(value)  # not a subclass, such as an enum, which other processes may lack


def items(name: str, value: Any) -> list[Any]:
    if type(value) is list:
        return value[:]
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise invalid(name, "a list", value)
    return value.tolist() if hasattr(value, "tolist") else list(value)


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise invalid(name, "one of " + ", ".join(map(str, choices)), value)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Only for a slip of a letter or two. Long names that merely share their words are no match."""
    for close in difflib.get_close_matches(name, list(known), n=1):
        ours, theirs = close.lstrip("-"), name.lstrip("-")
        letters, ratio = len(ours + theirs), difflib.SequenceMatcher(None, ours, theirs).ratio()
        if ratio >= 0.75 and round(letters * (1 - ratio)) <= (3 if letters >= 28 else 2):
            return f" Did you mean {close}?"
    return ""


class UnknownOptionError(TypeError, ValueError):
    """A TypeError like any unknown keyword, and a ValueError like every other refusal."""


def known_options(
    given: Mapping[str, Any],
    known: Collection[str],
    ignored: Collection[str],
    lacking: Mapping[str, tuple[Any, ...]],
) -> dict[str, Any]:
    """Keep the `known` options of `given`, and deal with the rest of vLLM's.

    `ignored` ones only tune vLLM's internals. `lacking` ones would change results, so they are
    refused unless they are None or have one of the listed values, which ask for nothing.
    """
    for name, value in given.items():
        if name in known:
            continue
        if name in ignored:
            if value is not None:
                warn_once(f"{name} tunes vLLM's internals and has no effect in vllm_rocm")
        elif name not in lacking:
            hint = suggestion(name, [*known, *ignored, *lacking])
            raise UnknownOptionError(f"Unknown option {name}.{hint}")
        elif value is not None and not any(value == neutral for neutral in lacking[name]):
            raise ValueError(f"{name}={reprlib.repr(value)} is not supported by vllm_rocm")
    return {name: value for name, value in given.items() if name in known}
