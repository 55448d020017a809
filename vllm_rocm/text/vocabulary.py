"""The bytes and text of single tokens, each on its own, and scores in the form that callers get."""

import functools
import re
from typing import Any

from vllm_rocm.logprobs import Logprob
from vllm_rocm.plan import TokenScore

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._backend = tokenizer.backend_tokenizer
        # The decoders of tokenizers give only text, in which a part of a character is lost.
        self._byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        self.bytes_of = functools.cache(self._bytes_of)
        self.text_of = functools.cache(self._text_of)

    @functools.cached_property
    def _decoder_json(self) -> bytes:
        return decoder.__getstate__() if (decoder := self._backend.decoder) else b""

    @functools.cached_property
    def _added_ids(self) -> set[int]:
        return set(self._backend.get_added_tokens_decoder())

    @functools.cached_property
    def special(self) -> set[int]:
        return {i for i, each in self._backend.get_added_tokens_decoder().items() if each.special}

    def special_among(self, texts: tuple[str, ...]) -> dict[str, int]:
        ids = {text: self._backend.token_to_id(text) for text in texts}
        return {text: token for text, token in ids.items() if token in self.special}

    def _bytes_of(self, token: int) -> bytes:
        """What it adds to a text. That may be part of a character, or begin with a space."""
        piece: str = self._backend.id_to_token(token) or ""  # a model may have spare ids
        if token in self._added_ids:
            return piece.encode()
        if b'"ByteLevel"' in self._decoder_json and self._byte_of.keys() >= set(piece):
            return bytes(self._byte_of[letter] for letter in piece)
        if b'"ByteFallback"' in self._decoder_json and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()

    def _text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="replace")

    def unique_text_of(self, token: int) -> str:
        """As OpenAI spells a token that holds part of a character."""
        if "\ufffd" not in (text := self.text_of(token)):
            return text
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def characters_in(self, token: int) -> int:
        """Those that begin in it."""
        return sum(byte & 0xC0 != 0x80 for byte in self.bytes_of(token))


def logprobs_at(token: int, score: TokenScore, vocabulary: Vocabulary | None) -> dict[int, Logprob]:
    text_of = vocabulary.text_of if vocabulary else _no_text
    logprobs = {token: Logprob(score.logprob, score.rank or None, text_of(token))}
    if score.top_tokens:
        for index, each in enumerate(score.top_tokens):
            logprobs[each] = Logprob(score.top_logprobs[index], index + 1, text_of(each))
    return logprobs


def _no_text(token: int) -> None:
    return None
