"""The forms that a prompt can take."""

from typing import Any, TypedDict


class _Salted(TypedDict, total=False):
    cache_salt: str  # only prompts with the same salt share cached blocks
    kv_transfer_params: dict[str, Any]  # docs/fleet.md


class TextPrompt(_Salted):
    prompt: str


class TokensPrompt(_Salted):
    prompt_token_ids: list[int]


PromptType = str | list[int] | TextPrompt | TokensPrompt
