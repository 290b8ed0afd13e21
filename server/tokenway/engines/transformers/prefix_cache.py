"""The states of finished sequences, from which later ones go on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenway.engines.transformers.states import State
from tokenway.tokens.encoder import Ids

_MOST_PREFIXES = 512
"""A look-up compares with each of them."""


class Owner(NamedTuple):
    """Nothing is shared between two of them."""

    salt: str | None
    adapter_key: str | None


def shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differs = np.asarray(first[:length]) != np.asarray(second[:length])
    return int(differs.argmax()) if differs.any() else length


@dataclass(frozen=True, eq=False)
class Prefix:
    owner: Owner
    ids: Ids
    """The state has been through some or all of them."""
    state: State

    def usable_for(self, ids: Ids) -> int:
        """How many of the ids it would spare."""
        shared = min(shared_length(self.ids, ids), self.state.length)
        return shared if self.state.can_rewind or shared == self.state.length else 0


class PrefixCache:
    def __init__(self) -> None:
        self._prefixes: list[Prefix] = []
        """The least recently used is first."""

    def add(self, new: Prefix) -> None:
        """One that it makes needless goes, so a conversation is held once, not once a turn."""
        own = [old for old in self._prefixes if old.owner == new.owner]
        if any(_covers(old, new) for old in own):
            return
        needless = {old for old in own if _covers(new, old)}
        self._prefixes = [old for old in self._prefixes if old not in needless]
        self._prefixes.append(new)
        del self._prefixes[:-_MOST_PREFIXES]

    def best_for(
        self, owner: Owner, ids: Ids, running: Iterable[Prefix]
    ) -> tuple[int, State | None]:
        """How many of the ids can be spared, and by which state."""
        length, best = 0, None
        for prefix in (*running, *reversed(self._prefixes)):
            if prefix.owner == owner and (usable := prefix.usable_for(ids)) > length:
                length, best = usable, prefix
        if best and best in self._prefixes:
            self._prefixes.remove(best)
            self._prefixes.append(best)
        return length, best.state if best else None

    def shrink_to(self, size: int) -> None:
        held = sum(prefix.state.size for prefix in self._prefixes)
        while self._prefixes and held > size:
            held -= self._prefixes.pop(0).state.size

    def clear(self) -> None:
        self._prefixes = []


def _covers(longer: Prefix, shorter: Prefix) -> bool:
    length = shorter.state.length
    return longer.usable_for(shorter.ids[:length]) == length
