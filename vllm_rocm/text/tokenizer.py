"""Loads the tokenizer, and turns text into ids."""

from typing import Any

from vllm_rocm.text.tokenizer_files import load_tokenizer as load_tokenizer


def encode(tokenizer: Any, text: str, *, add_special_tokens: bool) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    return ids
