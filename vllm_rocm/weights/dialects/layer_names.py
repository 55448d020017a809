"""The lists with which a `quantization_config` says which layers it covers."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from vllm_rocm import checks

_FUSED_NAMES = {r"[qkv]_proj$": "qkv_proj", r"(gate|up)_proj$": "gate_up_proj"}


def listed(config: Mapping[str, Any], key: str) -> list[str]:
    return [checks.text(key, name) for name in checks.items(key, config.get(key) or [])]


class LayerNames:
    """An entry is any run of a name's parts, a glob, or a pattern after `re:`."""

    def __init__(self, entries: Sequence[str]) -> None:
        try:
            self._patterns = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
        except re.error as error:
            raise ValueError(f"The layer pattern {error.pattern!r} is not valid: {error}") from None
        self._globs, self._plain = [entry for entry in entries if "*" in entry], set(entries)

    def __contains__(self, name: str) -> bool:
        fused = (re.sub(part, joined, name) for part, joined in _FUSED_NAMES.items())
        return any(map(self._matches, {name, *fused}))

    def _matches(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        return (
            not self._plain.isdisjoint(runs)
            or any(pattern.match(name) for pattern in self._patterns)
            or any(fnmatchcase(name, glob) for glob in self._globs)
        )
