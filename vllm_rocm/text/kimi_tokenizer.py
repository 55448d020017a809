"""Turns Kimi's tiktoken file into the rules of a tokenizer.json, without the model's own code."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

# The file holds only ranks. How text is split, and how many ids follow them, is in Kimi's code.
_UPPER, _LOWER = (
    rf"[{c}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for c in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ADDED_IDS = 256


class _Converter(TikTokenConverter):  # type: ignore[misc]
    @staticmethod
    def load_tiktoken_bpe(path: Path) -> dict[bytes, int]:
        """transformers would need the tiktoken package for this."""
        lines = (line.split() for line in path.read_bytes().splitlines() if line)
        try:
            return {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        except ValueError:
            raise ValueError(f"{path.name} is damaged, or is not a tiktoken file") from None


def kimi_rules(path: Path, settings: dict[str, Any]) -> Tokenizer:
    rules, named = _Converter(path, PATTERN).converted(), settings.get("added_tokens_decoder") or {}
    first = rules.get_vocab_size()
    if min(map(int, named), default=first) != first:
        raise ValueError(f"{path.name} has {first} tokens, but the added ones do not follow them")
    for token in range(first, first + _ADDED_IDS):
        entry = named.get(str(token)) or {"content": f"<|reserved_token_{token}|>", "special": True}
        rules.add_tokens([AddedToken(**entry)])
    return rules
