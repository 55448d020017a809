"""Finds stop strings in text that arrives in pieces."""


class StopScanner:
    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self._stops, self._include = stops, include_stop
        self._held = ""  # the longest tail that could still become a stop string

    def feed(self, piece: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is safe to show, and the stop string if one has ended."""
        text, old = self._held + piece, len(self._held)
        found = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if may_stop and (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if found:
            end, start, stop = min(found)  # the first to end, so the cut into pieces plays no part
            self._held = ""
            return text[: end if self._include else start], stop
        safe = min(_possible_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _possible_start(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
