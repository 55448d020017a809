"""The bytes and text of single tokens, each on its own, and scores in the form that callers get."""

import functools
import json
import re
from typing import Any

from vllm_rocm.logprobs import Logprob
from vllm_rocm.plan import TokenScore

# A byte-level vocabulary spells printable Latin-1 as itself, and the other bytes from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(0x100 + i): b for i, b in enumerate(_OTHERS)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._texts: dict[int, str] = {}
        self.bytes_of = functools.cache(self._bytes_of)

    @functools.cached_property
    def _decoder(self) -> str:
        decoder = self._backend.decoder
        return json.dumps(json.loads(decoder.__getstate__())) if decoder else ""

    @functools.cached_property
    def _added(self) -> set[int]:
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
        if token in self._added:
            return piece.encode()
        if '"ByteLevel"' in self._decoder and all(letter in _BYTE_OF for letter in piece):
            return bytes(_BYTE_OF[letter] for letter in piece)
        if '"ByteFallback"' in self._decoder and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()

    def text_of(self, token: int) -> str:
        if (text := self._texts.get(token)) is None:
            text = self._texts[token] = self.bytes_of(token).decode(errors="replace")
        return text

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
    place = {token: Logprob(score.logprob, score.rank or None, text_of(token))}
    if score.top_tokens:
        for index, each in enumerate(score.top_tokens):
            place[each] = Logprob(score.top_logprobs[index], index + 1, text_of(each))
    return place


def _no_text(token: int) -> None:
    return None
