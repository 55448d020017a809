"""Runs one reply through its parsers: first for the thought, then for calls."""

from vllm_rocm.text.reply_parser import Event, Kind, ReplyParser, Without


class ReplyReader:
    def __init__(
        self,
        thinking: ReplyParser | None,
        calls: ReplyParser | None,
        hidden: tuple[str, ...] = (),
        *,
        only_one: bool = False,
    ) -> None:
        """`hidden` are the markers to drop where they mark nothing."""
        self._thinking, self._calls = thinking, calls
        self._only_one, self._call_count = only_one, 0
        kinds: tuple[Kind, ...] = ("reasoning", "content") if hidden else ()
        self._filters = {kind: Without(kind, hidden) for kind in kinds}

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
            events = _through(self._calls, "content", events, last)
        for kind, parser in self._filters.items():
            events = _through(parser, kind, events, last)
        return list(filter(self._is_wanted, events)) if self._only_one else events

    def _is_wanted(self, event: Event) -> bool:
        self._call_count += event[0] == "name"
        return self._call_count < 2 or event[0] not in ("name", "arguments")


def _through(parser: ReplyParser, kind: Kind, events: list[Event], last: bool) -> list[Event]:
    text = "".join(piece for each, piece in events if each == kind)
    return [event for event in events if event[0] != kind] + parser.feed(text, last=last)


def _thought_until_a_call(events: list[Event]) -> list[Event]:
    is_prose = events and events[0][0] == "content"
    return [("reasoning", events[0][1]), *events[1:]] if is_prose else events
