"""A cache that is asked thousands of times for one request."""

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_FEWEST_ENTRIES = 24
"""So that a few huge entries cannot push every conversation out."""


class Recent(Generic[K, V]):
    """Keeps what was used lately, within a number of bytes. Threads may share it.

    Entries are dropped by halves, so that a hit costs one lookup and no bookkeeping.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._newer: dict[K, tuple[V, int]] = {}
        self._older: dict[K, tuple[V, int]] = {}
        self._newer_bytes = 0

    def get(self, key: K) -> V | None:
        if entry := self._newer.get(key):
            return entry[0]
        if entry := self._older.pop(key, None):
            self.put(key, *entry)
            return entry[0]
        return None

    def put(self, key: K, value: V, size: int) -> None:
        if size > self._most_bytes // _FEWEST_ENTRIES:
            return
        if replaced := self._newer.pop(key, None):
            self._newer_bytes -= replaced[1]
        if self._newer_bytes + size > self._most_bytes // 2:
            self._older, self._newer, self._newer_bytes = self._newer, {}, 0
        self._newer[key] = (value, size)
        self._newer_bytes += size
