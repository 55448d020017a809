"""Runs one reply through its parsers: first for the thought, then for calls."""

from vllm_rocm.text.reasoning import ReasoningParser
from vllm_rocm.text.reply_parser import Event, ReplyParser, WordFilter


class ReplyReader:
    """Its events come in the order of the reply, wherever that was cut into pieces."""

    def __init__(
        self,
        thinking: ReasoningParser | None,
        calls: ReplyParser | None,
        hidden: tuple[str, ...] = (),
        *,
        only_one: bool = False,
    ) -> None:
        """`hidden` are the markers to drop where they mark nothing."""
        self._thinking, self._calls, self._hidden = thinking, calls, hidden
        self._only_one, self._call_count = only_one, 0
        self._filter: WordFilter | None = None  # for the current run of one kind of text

    def feed(self, text: str, finish_reason: str | None = None) -> list[Event]:
        last = finish_reason is not None
        events: list[Event] = [("content", text)] if text else []
        if self._thinking is not None:
            events = self._thinking.feed(text, last=last)
        if finish_reason != "stop":  # the model might yet have closed its thought
            events = [("reasoning" if kind == "unclosed" else kind, each) for kind, each in events]
        if self._calls is not None and events and events[-1][0] == "unclosed":
            events += _thought_until_a_call(self._calls.feed(events.pop()[1], last=True))
        elif self._calls is not None:
            answer = events.pop()[1] if events and events[-1][0] == "content" else ""
            events += self._calls.feed(answer, last=last)
        if self._hidden:
            events = self._without_markers(events, last)
        if self._thinking is not None and self._thinking.tags.as_content:
            events = [("content" if kind == "reasoning" else kind, each) for kind, each in events]
        return list(filter(self._is_wanted, events)) if self._only_one else events

    def _without_markers(self, events: list[Event], last: bool) -> list[Event]:
        kept: list[Event] = []
        for kind, text in events:
            if self._filter and self._filter.kind != kind:
                kept += self._filter.feed("", last=True)
                self._filter = None
            if kind in ("reasoning", "content"):
                self._filter = self._filter or WordFilter(kind, self._hidden)
            kept += self._filter.feed(text) if self._filter else [(kind, text)]
        return kept + self._filter.feed("", last=True) if last and self._filter else kept

    def _is_wanted(self, event: Event) -> bool:
        self._call_count += event[0] == "name"
        return self._call_count < 2 or event[0] not in ("name", "arguments")


def _thought_until_a_call(events: list[Event]) -> list[Event]:
    is_prose = events and events[0][0] == "content"
    return [("reasoning", events[0][1]), *events[1:]] if is_prose else events
