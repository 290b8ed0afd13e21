"""Where gateways that share no state would all send a conversation, and whether any others do.

A home is found by rendezvous hashing. A gateway that sees every turn of its conversations is
alone, and may place them by work. The more turns it misses, the more it trusts their homes.
"""

from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple, Self, TypeVar

from xxhash import xxh3_64_intdigest as hash_of

from tokenway.engines.base import Affinity, EngineRequest
from tokenway.engines.routing.prefixes import BLOCK, prefixes_of
from tokenway.engines.routing.ranks import Rank

MOST_REMEMBERED = 1 << 15
"""Of turns, and of forks."""
POPULAR = 16
"""A prefix is, once more prompts have forked from it. Fewer, such as rollouts, share a home."""
_LATEST_TURNS = 32
GUESSED_TRUST = 0.5
"""For raw prompts, which do not show their turns."""

V = TypeVar("V")


class Keys(NamedTuple):
    """Of a request, each within its cache salt and adapter."""

    affinity: Affinity
    tokens: int
    prefixes: list[int]
    conversation: int
    turn: int
    last_turn: int

    @classmethod
    def of(cls, request: EngineRequest) -> Self:
        affinity = request.affinity
        scope = hash_of(repr((request.cache_salt, request.adapter)).encode())
        return cls(
            affinity,
            len(request.prompt),
            prefixes_of(request.prompt, hash_of(affinity.images, scope)),
            hash_of(affinity.conversation, scope),
            hash_of(affinity.turn, scope),
            hash_of(affinity.last_turn, scope),
        )


class Turn(NamedTuple):
    rank: bytes | None
    """None for a first turn that several conversations have."""
    tokens: int


class _Latest(OrderedDict[int, V]):
    def put(self, key: int, value: V) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > MOST_REMEMBERED:
            self.popitem(last=False)


class Homes:
    def __init__(self) -> None:
        self._turns: _Latest[Turn] = _Latest()
        self._forks: _Latest[int] = _Latest()
        """How many prompts went on from a prefix in a new way: in all, and of one opening."""
        self._missed_share, self._further_turns = 1 / 16, 4
        """Of the latest further turns, those whose last turn was not seen here. First a guess."""

    def last_turn(self, keys: Keys) -> Turn | None:
        if not keys.affinity.last_turn:
            return None
        last = self._turns.get(keys.last_turn)
        if keys.turn not in self._turns:  # Further choices and tries tell nothing new.
            self._further_turns = min(_LATEST_TURNS, self._further_turns + 1)
            self._missed_share += ((last is None) - self._missed_share) / self._further_turns
        return last

    def trust(self, keys: Keys, last: Turn | None) -> float:
        """From 0 to 1: how surely other gateways send this conversation to its home."""
        if keys.affinity.is_named and not last:
            return 1
        trust = min(1, 3 * self._missed_share)  # One of two gateways misses only half.
        return trust if keys.affinity.turn else max(trust, GUESSED_TRUST)

    def popular_part(self, keys: Keys) -> tuple[int, int]:
        """The blocks of the longest popular prefix, and its forks."""
        for blocks in reversed(range(len(keys.prefixes))):
            if (forks := self._forks.get(keys.prefixes[blocks], 0)) > POPULAR:
                return blocks, forks
        return 0, POPULAR

    def home(self, keys: Keys, popular: int, ranks: Collection[Rank]) -> Rank:
        """Where many open alike, each is known by its first block after the `popular` ones."""
        key, prefixes = keys.conversation, keys.prefixes
        if self._forks.get(prefixes[popular] ^ key, 0) > POPULAR and not keys.affinity.is_named:
            key = prefixes[min(popular + 1, len(prefixes) - 1)]
        return max(ranks, key=lambda rank: hash_of(rank.name, key))

    def note(self, keys: Keys, known: int, rank: Rank) -> None:
        """`known` are the most blocks that any rank had."""
        is_shared = not keys.affinity.last_turn and keys.turn in self._turns
        self._turns.put(keys.turn, Turn(None if is_shared else rank.name, keys.tokens))
        whole = keys.tokens // BLOCK
        if known < whole or not keys.affinity.last_turn:  # Not for each of many short turns.
            prefix = keys.prefixes[min(known, whole)]
            for key in (prefix, prefix ^ keys.conversation):
                self._forks.put(key, self._forks.get(key, 0) + 1)
