"""Reads engine options from a flag's text, and checks those that have parts."""

import json
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from vllm_rocm import checks

# The keys of structured_outputs_config. A schema never allows additional properties unasked.
IGNORED_KEYS = ("backend", "disable_fallback", "disable_additional_properties")
LACKING_KEYS: dict[str, tuple[Any, ...]] = {
    "disable_any_whitespace": (False,),
    "enable_in_reasoning": (False,),
    "reasoning_parser_plugin": ("",),
}
_MEDIA_SIZES = {
    "image": ("width", "height"),
    "video": ("num_frames", "width", "height"),
    "audio": ("length",),
}


def size(value: str) -> int:
    """An integer, with k, m, g for powers of 1000 and K, M, G for powers of 1024. auto is -1."""
    if value == "auto":
        return -1
    units = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
    return (
        int(Fraction(str(float(value[:-1]))) * units[value[-1]])
        if value[-1:] in units
        else int(value)
    )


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


def reasoning_parser_in(structured_outputs_config: Mapping[str, Any]) -> str | None:
    name = "reasoning_parser"
    found = checks.known_options(structured_outputs_config, (name,), IGNORED_KEYS, LACKING_KEYS)
    return checks.text(name, found.get(name) or "") or None


def image_limit(limits: Mapping[str, Any] | None) -> int:
    limit = (limits or {}).get("image")
    count = limit.get("count") if isinstance(limit, Mapping) else limit
    return 999 if count is None else int(count)  # as in vLLM


def check_media_limits(limits: Mapping[str, Any]) -> None:
    for kind, limit in limits.items():
        name = f"limit_mm_per_prompt's {checks.text('a kind of media', kind)}"
        if kind not in _MEDIA_SIZES and (hint := checks.suggestion(kind, _MEDIA_SIZES)):
            raise ValueError(f"{name} is no kind of media.{hint}")  # models add kinds of their own
        for key, value in (limit if isinstance(limit, Mapping) else {"count": limit}).items():
            checks.one_of(f"A key of {name}", key, ("count", *_MEDIA_SIZES.get(kind, ())))
            if value is not None:
                checks.integer(f"{name} {key}", value, 0 if key == "count" else 1)
