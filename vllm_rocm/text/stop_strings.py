"""Finds stop strings in text that arrives in pieces. A character costs the same for any number."""

from collections import deque


class _Prefix:
    """The start of one stop string or more: a state of an Aho-Corasick automaton."""

    __slots__ = ("ending", "length", "longer", "shorter")

    def __init__(self, length: int) -> None:
        self.length = length
        self.longer: dict[str, _Prefix] = {}
        self.shorter: _Prefix | None = None  # the longest other prefix with which this one ends
        self.ending: str | None = None  # the longest stop string with which it ends

    def after(self, letter: str) -> "_Prefix":
        prefix = self
        while letter not in prefix.longer and prefix.shorter is not None:
            prefix = prefix.shorter
        return prefix.longer.get(letter, prefix)


class StopStrings:
    """Shared by all the sequences that have them."""

    def __init__(self, stops: list[str]) -> None:
        self.empty = _Prefix(0)
        for stop in stops:
            prefix = self.empty
            for letter in stop:
                prefix = prefix.longer.setdefault(letter, _Prefix(prefix.length + 1))
            prefix.ending = stop
        by_length = deque([self.empty])
        while by_length:
            parent = by_length.popleft()
            for letter, prefix in parent.longer.items():
                prefix.shorter = parent.shorter.after(letter) if parent.shorter else parent
                prefix.ending = prefix.ending or prefix.shorter.ending
                by_length.append(prefix)


class StopScanner:
    def __init__(self, stops: StopStrings, include_stop: bool) -> None:
        self._prefix, self._include = stops.empty, include_stop
        self._held = ""  # the longest tail that could still become a stop string

    def feed(self, piece: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is safe to show, and the stop string if one has ended."""
        text, prefix = self._held + piece, self._prefix
        for end, letter in enumerate(piece, len(self._held) + 1):
            prefix = prefix.after(letter)
            if prefix.ending and may_stop:
                self._held = ""
                return text[: end if self._include else end - len(prefix.ending)], prefix.ending
        while not prefix.longer and prefix.shorter:  # a whole one that was passed over
            prefix = prefix.shorter
        safe = len(text) - prefix.length
        self._prefix, self._held = prefix, text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
