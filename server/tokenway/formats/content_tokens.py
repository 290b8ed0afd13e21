"""Which tokens spell a reply's content, apart from its reasoning, calls and markup."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence

from tokenway.core.events import Content, Event
from tokenway.parsers.output import Output

_MOST_HELD_BYTES = 256
"""Of markup that a parser may have read past the text which it releases."""


class ContentTokens:
    """Parsers hold text back, so each piece of content is looked for in the latest tokens."""

    def __init__(self, out: Output, token_ids: Sequence[int]) -> None:
        self._out = out
        self._token_ids = token_ids
        self._bytes = bytearray()
        self._ends = array("Q")
        """Where each token ends in those bytes."""
        self._cursor = 0
        """Where the latest piece of content ends in them."""
        self._events: list[Event] = []
        self._next_event = self._seen_of_event = 0
        self._content_length = 0
        self._positions, self._offsets = array("I"), array("Q")

    def update(self) -> None:
        """Call it after each token, and after the finish."""
        for id in self._token_ids[len(self._ends) :]:
            self._bytes += self._out.vocabulary.bytes_of(id)
            self._ends.append(len(self._bytes))
        if self._events is not self._out.events:
            self._events, self._next_event, self._seen_of_event = self._out.events, 0, 0
        for place in range(self._next_event, len(self._events)):
            if place > self._next_event:
                self._next_event, self._seen_of_event = place, 0
            event = self._events[place]
            if isinstance(event, Content) and len(event.text) > self._seen_of_event:
                self._locate(event.text[self._seen_of_event :])
                self._seen_of_event = len(event.text)

    def _locate(self, piece: str) -> None:
        data, start = piece.encode(), self._cursor
        if not (self._content_length and self._bytes.startswith(data, start)):
            earliest = max(start, len(self._bytes) - len(data) - _MOST_HELD_BYTES)
            start = self._bytes.rfind(data, earliest)
        if start < 0:  # It lacks a special token, or has U+FFFD for broken bytes.
            start = self._cursor if self._content_length else max(0, len(self._bytes) - 1)
            self._cursor = len(self._bytes)
        else:
            self._cursor = start + len(data)
        unassigned = self._positions[-1] + 1 if self._positions else 0
        first = max(unassigned, bisect_left(self._ends, start + 1))
        for position in range(first, bisect_left(self._ends, self._cursor) + 1):
            self._positions.append(position)
            self._offsets.append(self._content_length)
        self._content_length += len(piece)

    def between(self, start: int, end: int) -> Sequence[int]:
        """The positions in the output of the tokens for these characters of all the content."""
        return self._positions[bisect_left(self._offsets, start) : bisect_left(self._offsets, end)]
