"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        self._stops = stops
        self._include = include
        self.firsts = frozenset(stop[0] for stop in stops)
        self._held = ""
        self.armed = True
        """False until `min_tokens` have been generated."""
        self.matched: str | None = None

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop."""
        text, self._held = self._held + text, ""
        if self.firsts.isdisjoint(text):
            return text
        hits = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits and self.armed:
            end, start, self.matched = min(hits)
            return text[: end if self._include else start]
        for start, character in enumerate(text):
            if character in self.firsts and self._could_begin_stop(text[start:]):
                self._held = text[start:]
                return text[:start]
        return text

    def _could_begin_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) and stop != tail for stop in self._stops)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
