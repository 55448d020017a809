"""Turns a prompt into ids, with no more work than the model's context justifies."""

from collections.abc import Iterable, Iterator
from typing import Any

MAX_CHARACTERS_A_TOKEN, MIN_CHARACTER_LIMIT = 16, 2**19
_USUAL_CHARACTERS_A_TOKEN = 4
# Tokenizing takes hundreds of bytes a character. So a long text is first counted in slices, and
# many short ones go in batches.
_SLICE_CHARACTERS, _BATCH_CHARACTERS = 2**15, 2**18
_TOKENS_A_CUT = 32  # that a slice may have more than the same text within the whole


class Segmented(str):
    """A prompt in which only the template's markup is control tokens, whatever its texts spell."""

    _segments: list[str]  # a text, a token or nothing, a text, and so on

    @classmethod
    def cut_at(cls, edge: str, text: str) -> "Segmented":
        whole = cls("".join(segments := text.split(edge)))
        whole._segments = segments
        return whole

    def ids(self, backend: Any) -> list[int]:
        plain, ids = type(backend)(backend.model), []  # it has no added tokens
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        for at, each in enumerate(plain.encode_batch_fast(self._segments[::2])):
            if at and (marker := self._segments[2 * at - 1]):
                if (token := backend.token_to_id(marker)) is None:
                    raise ValueError(
                        f"The chat template needs the token {marker}, which is missing"
                    )
                ids.append(token)
            ids += each.ids
        return ids


def encode(tokenizer: Any, text: str, *, add_special_tokens: bool) -> list[int]:
    if isinstance(text, Segmented):
        return text.ids(tokenizer.backend_tokenizer)
    ids: list[int] = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    return ids


def encode_within(
    tokenizer: Any, text: str, context: int, *, add_special_tokens: bool
) -> list[int]:
    """The ids may still be more than the `context` holds, but not far more."""
    _refuse_if_far_too_long(tokenizer, text, context)
    return encode(tokenizer, text, add_special_tokens=add_special_tokens)


def encode_each_within(
    tokenizer: Any, texts: Iterable[str], context: int, *, add_special_tokens: bool
) -> Iterator[list[int]]:
    """`encode_within` for plain texts, in batches, which the tokenizer spreads over all cores."""
    from transformers import TokenizersBackend

    for batch in _batches(texts):
        for text in batch:
            _refuse_if_far_too_long(tokenizer, text, context)
        if type(tokenizer) is TokenizersBackend:
            backend = tokenizer.backend_tokenizer
            found = backend.encode_batch_fast(batch, add_special_tokens=add_special_tokens)
            yield from (each.ids for each in found)
        else:  # a model's own class may change a text before its backend sees it
            yield from (encode(tokenizer, t, add_special_tokens=add_special_tokens) for t in batch)


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for text in texts:
        if batch and characters + len(text) > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
        batch.append(text)
        characters += len(text)
    if batch:
        yield batch


def _refuse_if_far_too_long(tokenizer: Any, text: str, context: int) -> None:
    if len(text) > (limit := max(MAX_CHARACTERS_A_TOKEN * context, MIN_CHARACTER_LIMIT)):
        raise ValueError(f"{too_long(context)} {len(text)} characters, and the limit is {limit}")
    if len(text) > max(_USUAL_CHARACTERS_A_TOKEN * context, _SLICE_CHARACTERS):
        count = 0
        for at in range(0, len(text), _SLICE_CHARACTERS):
            piece = text[at : at + _SLICE_CHARACTERS]
            count += len(encode(tokenizer, piece, add_special_tokens=False)) - _TOKENS_A_CUT
            if count > context:
                raise ValueError(f"{too_long(context)} at least {count}")


def too_long(context: int) -> str:
    """Clients look for these words."""
    return f"The maximum context length is {context} tokens, but the prompt has"
