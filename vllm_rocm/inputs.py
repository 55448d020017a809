"""The forms that a prompt can take."""

from typing import Any, TypedDict


class _Extras(TypedDict, total=False):
    cache_salt: str  # only prompts with the same salt share cached blocks
    kv_transfer_params: dict[str, Any]  # docs/fleet.md
    multi_modal_data: dict[str, Any]  # docs/images.md
    mm_processor_kwargs: dict[str, Any]


class TextPrompt(_Extras):
    prompt: str


class TokensPrompt(_Extras):
    prompt_token_ids: list[int]


PromptType = str | list[int] | TextPrompt | TokensPrompt
