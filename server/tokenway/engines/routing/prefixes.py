"""Which prefixes an engine probably has cached, going by the prompts that it was sent."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import count
from statistics import median_low

from xxhash import xxh3_64_intdigest

from tokenway.tokens.encoder import Ids

BLOCK = 256
"""Tokens. A prefix is remembered in whole blocks, or as a whole prompt."""


def prefixes_of(ids: Ids, scope: int) -> list[int]:
    """A hash for each prefix, from that of no blocks to the whole prompt. Any gateway agrees."""
    view, hashes = memoryview(ids), [scope]
    for start in range(0, len(ids), BLOCK):
        hashes.append(xxh3_64_intdigest(view[start : start + BLOCK], hashes[-1]))
    return hashes


class Prefixes:
    """Like an engine's own cache, it loses what has been unused for longest."""

    def __init__(self) -> None:
        self._last_uses: dict[int, int] = {}
        self._uses = count()
        self._most = 0

    def __len__(self) -> int:
        return len(self._last_uses)

    def __contains__(self, prefix: int) -> bool:
        return prefix in self._last_uses

    def blocks_of(self, prefixes: Sequence[int]) -> int:
        """How many of a prompt's blocks it has."""
        return bisect_left(prefixes, True, 1, key=lambda prefix: prefix not in self._last_uses) - 1

    def add(self, prefixes: Sequence[int]) -> None:
        """The longer ones count as older, so that a prompt's start outlasts its end."""
        self._last_uses.update(zip(reversed(prefixes), self._uses, strict=False))
        self.limit(self._most)

    def limit(self, most: int) -> None:
        self._most = most
        while len(self) > most:  # Half goes at once, so that adding need not keep an order.
            middle = median_low(self._last_uses.values())
            self._last_uses = {key: use for key, use in self._last_uses.items() if use > middle}

    def discard(self, prefixes: Iterable[int]) -> None:
        for prefix in prefixes:
            self._last_uses.pop(prefix, None)

    def clear(self) -> None:
        self._last_uses.clear()
