"""Turns the texts, or pairs of texts, of a pooling model into prompts that fit its context."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vllm_rocm import checks
from vllm_rocm.pooling import Pooling
from vllm_rocm.text.encoding import MAX_CHARACTERS_A_TOKEN, MIN_CHARACTER_LIMIT, too_long

Prompt = dict[str, Any]
_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 2**18  # tokenizing takes hundreds of bytes a character


@dataclass(frozen=True)
class Tokenization:
    """A caller's options, under vLLM's names."""

    truncate_prompt_tokens: int | None = None  # -1: to the context
    truncation_side: str = "right"  # the one that is cut off
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        checks.one_of("truncation_side", self.truncation_side, ("left", "right"))
        checks.boolean("add_special_tokens", self.add_special_tokens)

    def cut(self, ids: list[int], count: int) -> list[int]:
        return ids[:count] if self.truncation_side == "right" else ids[max(0, len(ids) - count) :]


class PooledPrompts:
    """Any thread may use it."""

    def __init__(self, pooling: Pooling, tokenizer: Any, context: int) -> None:
        self.pooling, self._tokenizer, self._context = pooling, tokenizer, context

    def singles(self, given: list[Any], options: Tokenization) -> Iterator[Prompt]:
        """From prompts in any of their forms."""
        kept, prompts = self._kept(options), list(map(_as_dict, given))
        texts = ("" if "prompt_token_ids" in each else each.get("prompt") for each in prompts)
        checked = zip(_numbered(self._text, texts, len(prompts)), prompts, strict=True)
        wanted = [text for text, prompt in checked if "prompt_token_ids" not in prompt]
        encoded = self._encoded(wanted, self.pooling.text_prefix)

        def made(prompt: Prompt) -> Prompt:
            if "prompt_token_ids" not in prompt:
                return prompt | self._joined([next(encoded)], kept, options)
            for name in prompt.keys() & {"prompt_token_ids", "token_type_ids"}:
                values = checks.items(name, prompt[name])
                prompt[name] = options.cut(values, kept) if kept else values
            return self._fitting(prompt)

        return _numbered(made, prompts, len(prompts))

    def pairs(
        self, firsts: list[str], seconds: list[str], options: Tokenization
    ) -> Iterator[Prompt]:
        """For a cross-encoder. A single first text goes with every second one."""
        kept = self._kept(options)
        queries, documents = (
            self._encoded(list(_numbered(self._text, texts, len(texts))), prefix)
            for texts, prefix in ((firsts, self.pooling.text_prefix), (seconds, ""))
        )
        both = zip(
            itertools.cycle(queries) if len(firsts) == 1 else queries, documents, strict=False
        )
        return _numbered(lambda pair: self._joined(list(pair), kept, options), both, len(seconds))

    def _kept(self, options: Tokenization) -> int | None:
        if (count := options.truncate_prompt_tokens) is None:
            return None
        name = "truncate_prompt_tokens, unless it is -1,"
        return self._context if count == -1 else checks.integer(name, count, 1, self._context)

    def _text(self, given: Any) -> str:
        limit = max(MAX_CHARACTERS_A_TOKEN * self._context, MIN_CHARACTER_LIMIT)
        if (count := len(text := checks.text("prompt", given))) > limit:
            raise ValueError(
                f"{too_long(self._context)} {count} characters, and the limit is {limit}"
            )
        return text

    def _encoded(self, texts: list[str], prefix: str) -> Iterator[list[int]]:
        """Without special tokens."""
        for at in range(0, len(texts), _TEXTS_AT_ONCE):
            some = [prefix + each for each in texts[at : at + _TEXTS_AT_ONCE]]
            are_short = sum(map(len, some)) <= _CHARACTERS_AT_ONCE
            for group in [some] if are_short else [[each] for each in some]:
                found = self._backend.encode_batch_fast(group, add_special_tokens=False)
                yield from (each.ids for each in found)

    def _joined(self, parts: list[list[int]], kept: int | None, options: Tokenization) -> Prompt:
        """As in transformers, special tokens stay, and the longer text is cut first."""
        layout = self._layouts[len(parts), options.add_special_tokens]
        if kept:
            if (room := kept - (len(layout) - len(parts))) < len(parts):
                raise ValueError(f"truncate_prompt_tokens is {kept}, which leaves no room for text")
            by_length = sorted(range(len(parts)), key=lambda part: len(parts[part]))
            for left, at in zip(range(len(parts), 0, -1), by_length, strict=True):
                parts[at] = options.cut(parts[at], room // left)
                room -= len(parts[at])
        ids: list[int] = []
        types: list[int] = []
        for part, token, kind in layout:
            ids += [token] if part is None else parts[part]
            types += [kind] * (len(ids) - len(types))
        typed = {"token_type_ids": types} if self.pooling.token_types > 1 and any(types) else {}
        return self._fitting({"prompt_token_ids": ids, **typed})

    def _fitting(self, prompt: Prompt) -> Prompt:
        ids, pad = prompt["prompt_token_ids"], self.pooling.trailing_pad
        if len(ids) > self._context:
            raise ValueError(
                f"{too_long(self._context)} {len(ids)}. With truncate_prompt_tokens it is cut."
            )
        while pad is not None and len(ids) > 1 and ids[-1] == pad:
            ids.pop()
        return prompt

    @property
    def _backend(self) -> Any:
        if self._rules.padding or self._rules.truncation:  # a call of the tokenizer leaves them set
            self._rules.no_padding()
            self._rules.no_truncation()
        return self._rules

    @cached_property
    def _rules(self) -> Any:
        if self._tokenizer is None:
            raise ValueError("With skip_tokenizer_init there is no tokenizer for text prompts")
        backend = self._tokenizer.backend_tokenizer
        if self.pooling.lowers_case:  # not the text itself, which may spell special tokens
            from tokenizers.normalizers import Lowercase, Sequence

            backend, own = copy.deepcopy(backend), [backend.normalizer]
            backend.normalizer = Sequence([Lowercase(), *(n for n in own if n is not None)])
        return backend

    @cached_property
    def _layouts(self) -> dict[tuple[int, bool], list[tuple[int | None, int, int]]]:
        """By the number of texts, and whether special tokens are added.

        An entry is the index of a text, or else None and a special token. Last comes its type.
        """
        layouts = {}
        for count, special in itertools.product((1, 2), (False, True)):
            probe = self._backend.encode(*["a"] * count, add_special_tokens=special)
            entries = zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True)
            layouts[count, special] = [
                entry
                for part, run in itertools.groupby(entries, lambda entry: entry[0])
                for entry in itertools.islice(run, None if part is None else 1)
            ]
        if self.pooling.ends_with_eos and (single := layouts[1, True])[-1][0] is not None:
            single.append((None, self._tokenizer.eos_token_id, 0))
        return layouts


def scored_texts(firsts: Any, seconds: Any) -> tuple[list[str], list[str]]:
    """Each side is a text or a list of them. One goes with many, or else they go in pairs."""
    queries, documents = (
        [checks.text("A text to score", each) for each in _listed(side)]
        for side in (firsts, seconds)
    )
    if not (queries and documents) or len(queries) not in (1, len(documents)):
        raise ValueError(
            "A score needs one query, or one for each document, and at least one document. "
            f"There are {len(queries)} and {len(documents)}."
        )
    return queries, documents


def _listed(side: Any) -> list[Any]:
    return [side] if isinstance(side, str) else checks.items("The texts to score", side)


def _as_dict(prompt: Any) -> Prompt:
    if isinstance(prompt, Mapping):
        return {name: value for name, value in prompt.items() if value is not None}
    return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}


def _numbered(make: Callable[[Any], Any], sources: Iterable[Any], count: int) -> Iterator[Any]:
    for index, source in enumerate(sources):
        try:
            yield make(source)
        except ValueError as error:
            raise ValueError(f"Prompt {index}: " * (count > 1) + str(error)) from None
