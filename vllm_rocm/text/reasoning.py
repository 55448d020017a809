"""For models that think between <think> and </think> before they answer."""

from typing import Literal

from vllm_rocm.text.reply_parser import WHITESPACE, Reading, ReplyParser

OPEN, CLOSE = "<think>", "</think>"
# Where a reply starts: before a thought that may come, at the start of one, within it, or past it.
Thought = Literal["possible", "opened", "begun", "over"]


def thought_after(prompt: str, begun: str | None = None) -> Thought:
    """`begun` is the text of the message that the reply continues."""
    if begun:
        return "begun" if begun.rfind(OPEN) > begun.rfind(CLOSE) else "over"
    ending = prompt.rstrip()
    return "opened" if ending.endswith(OPEN) else "over" if ending.endswith(CLOSE) else "possible"


class ReasoningParser(ReplyParser):
    def __init__(self, thought: Thought, call_markers: tuple[str, ...] = ()) -> None:
        super().__init__()
        self._thought, self._call_markers = thought, call_markers

    def _read(self) -> Reading[None]:
        if (yield from self._opening()):
            # A model may draft a call as it thinks. Only if the thought never ends did it mean it.
            if (yield from self._copy_until("reasoning", CLOSE, *self._call_markers)):
                closes = yield from self._take_until(CLOSE)
                self._pass_on("reasoning" if closes else "unclosed")
            yield from self._take(CLOSE)
            yield from self._take_run(WHITESPACE)
            self._held.clear()
        yield from self._copy_until("content")

    def _opening(self) -> Reading[bool]:
        """Returns whether a thought follows."""
        if self._thought in ("begun", "over"):
            return self._thought == "begun"
        yield from self._take_run(WHITESPACE)
        if thinks := bool((yield from self._take(OPEN))) or self._thought == "opened":
            yield from self._take_run(WHITESPACE)
            self._held.clear()
        return thinks
