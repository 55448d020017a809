"""The lists with which a `quantization_config` says which layers it covers."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import translate
from typing import Any

from vllm_rocm import checks

_FUSED_NAMES = {r"[qkv]_proj$": "qkv_proj", r"(gate|up)_proj$": "gate_up_proj"}
# What a model with towers calls its text model's layers.
_IN_WRAPPERS = ("model.language_model.", "language_model.model.")


def listed(config: Mapping[str, Any], key: str) -> list[str]:
    return [checks.text(key, name) for name in checks.items(key, config.get(key) or [])]


class LayerNames:
    """An entry is any run of a name's parts, a glob, or a pattern after `re:`."""

    def __init__(self, entries: Sequence[str]) -> None:
        try:
            self._patterns = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
        except re.error as error:
            raise ValueError(f"The layer pattern {error.pattern!r} is not valid: {error}") from None
        if globs := [translate(e) for e in entries if "*" in e and not e.startswith("re:")]:
            self._patterns.append(re.compile("|".join(globs)))
        self._plain = set(entries)

    def __contains__(self, name: str) -> bool:
        fused = (re.sub(part, joined, name) for part, joined in _FUSED_NAMES.items())
        names = {name, *fused}
        names |= {re.sub(r"\.experts\.\d+\.", ".experts.", each) for each in names}
        names |= {re.sub(r"^model\.", start, each) for each in names for start in _IN_WRAPPERS}
        return f"language_model.{name}" in self._plain or any(map(self._matches, names))

    def _matches(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        return any(each.match(name) for each in self._patterns) or not self._plain.isdisjoint(runs)
