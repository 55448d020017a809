"""Turns tokens into text as they arrive, never showing half a character."""

from collections.abc import Container

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_BROKEN = "\ufffd"
_CONTEXT_TOKENS = 8  # of the prompt. They decide whether the output starts with a space.


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skipped: Container[int]) -> None:
        self._tokenizer, self._skipped = tokenizer, skipped
        self._start([token for token in prompt[-_CONTEXT_TOKENS:] if token not in skipped])

    def _start(self, context: list[int]) -> None:
        # A context that starts inside a character can spoil the bytes that follow it.
        while context and _BROKEN in self._decode(context):
            context = context[1:]
        self._stream = DecodeStream(ids=context, skip_special_tokens=False)
        self._shown = context  # the tokens of the last piece
        self._held: list[int] = []

    def step(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._skipped:
            return ""
        self._held.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # the library's own, when stray bytes change text already shown
            held = self._held
            self._start([])
            return "".join(map(self.step, held))
        if piece is None:
            return ""
        self._shown, self._held = self._held, []
        return str(piece)

    def whole(self, tokens: list[int]) -> str:
        """The text of an entire output, in place of `step` and `flush`."""
        tokens = [token for token in tokens if token not in self._skipped]
        shown, text = self._decode(self._shown), self._decode(self._shown + tokens)
        if text.startswith(shown) and _BROKEN not in text:
            return text[len(shown) :]
        return "".join(map(self.step, tokens)) + self.flush()

    def flush(self) -> str:
        """What is still held when the output ends, less a last character that was cut."""
        shown = self._decode(self._shown)
        # Some decoders void a whole run of bytes for one bad byte, so drop tokens until it reads.
        for count in range(len(self._held), 0, -1):
            text = self._decode(self._shown + self._held[:count])
            if text.startswith(shown):
                return text[len(shown) :].rstrip(_BROKEN)
        return ""

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))
