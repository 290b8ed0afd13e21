"""Encodes a long text a window at a time: `tokenizers` takes about 500 bytes for each token.

Windows overlap, and two are joined where both have the same token, far from either's edge.
"""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

WINDOW = 1 << 17
_MARGIN = 1 << 10


class Located(NamedTuple):
    """Tokens, each with the characters that it came from."""

    ids: NDArray[np.uint32]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    def part(self, start: int, end: int | None = None) -> "Located":
        return Located(self.ids[start:end], self.starts[start:end], self.ends[start:end])

    def shifted(self, by: int) -> "Located":
        return Located(self.ids, self.starts + by, self.ends + by)

    def first_from(self, position: int) -> int:
        return int(np.searchsorted(self.starts, position))


def _encode(tokenizer: Any, text: str, start: int) -> Located:
    (encoding,) = tokenizer.encode_batch([text[start : start + WINDOW]], add_special_tokens=False)
    offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2) + start
    return Located(np.array(encoding.ids, np.uint32), offsets[:, 0], offsets[:, 1])


def windows(text: str, first: Any, later: Any) -> Iterator[Located]:
    """`first` is the tokenizer for the start of the text, and `later` the one for the rest."""
    current, end = _encode(first, text, 0), WINDOW
    while end < len(text):
        # Starting at a token keeps the phase of a run, such as digits that go in threes.
        place = current.first_from(end - 3 * _MARGIN)
        start = int(current.starts[place]) if place < len(current.ids) else end
        following = _encode(later, text, start)
        seam = start
        for own in range(current.first_from(start + _MARGIN), current.first_from(end - _MARGIN)):
            position = int(current.starts[own])
            ours, theirs = current.first_from(position), following.first_from(position)
            if current.ids[ours] in following.ids[theirs : theirs + 1] and (
                following.starts[theirs] == position
            ):
                seam = position
                break
        yield current.part(0, current.first_from(seam))
        current, end = following.part(following.first_from(seam)), start + WINDOW
    yield current


def by_byte_lengths(text: str, ids: NDArray[np.uint32], lengths: NDArray[Any]) -> Located | None:
    """None unless the tokens hold exactly the text's bytes."""
    data, ends = np.frombuffer(text.encode(), np.uint8), np.cumsum(lengths, dtype=np.int64)
    if not len(ends) or ends[-1] != len(data):
        return None
    characters = np.cumsum(data & 0xC0 != 0x80)  # Up to and including each byte's own.
    return Located(ids, characters[ends - lengths] - 1, characters[ends - 1])


def joined(parts: Iterable[Located]) -> "array[int]":
    ids = array("I")
    for part in parts:
        ids.frombytes(part.ids.tobytes())
    return ids
