"""Requests that may have several prompts, and their limits."""

from collections.abc import Iterable
from typing import Any

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols.wire import Json

MAX_PROMPTS = 2048
MAX_TOKENS_IN_ALL, MAX_CHARACTERS_IN_ALL = 2**20, 2**22  # a single prompt may have more


def as_prompt_list(given: Any, name: str) -> list[Any]:
    """A text, token ids, or a list of either."""
    prompts = [given] if isinstance(given, str) else checks.items(name, given)
    if not prompts or not isinstance(prompts[0], str | list):
        return [prompts]
    if len(prompts) > MAX_PROMPTS:
        raise ValueError(f"The request has {len(prompts)} prompts, and the limit is {MAX_PROMPTS}")
    characters = sum(len(each) for each in prompts if isinstance(each, str))
    if characters > MAX_CHARACTERS_IN_ALL and len(prompts) > 1:
        raise ValueError(f"Several prompts may have {MAX_CHARACTERS_IN_ALL} characters in all")
    return prompts


def texts_or_ids(body: Json, name: str) -> list[str | list[Any]]:
    listed = as_prompt_list(body.get(name), name)
    return [each if isinstance(each, str) else checks.items(name, each) for each in listed]


def within_token_limit(prompts: Iterable[Json]) -> list[Json]:
    """Given an iterator, it refuses before the rest are tokenized."""
    taken: list[Json] = []
    count = 0
    for prompt in prompts:
        count += len(prompt["prompt_token_ids"])
        if count > MAX_TOKENS_IN_ALL and taken:
            raise ValueError(f"Several prompts may have {MAX_TOKENS_IN_ALL} tokens in all")
        taken.append(prompt)
    return taken
