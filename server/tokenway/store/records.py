"""Records that are bounded in bytes and in time, each of which only its owner can find.

A record is kept for all of its time. When there is no room, the new write is refused. The exception
is a spare record, which makes way: the owner with most of those loses its least recently used.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

OVERHEAD = 512
"""The bytes that a record counts for its names and its places in the indexes."""
SWEPT_AT_ONCE = 64
"""So that one visit does not pay for all that expired since the last."""


class Collection(NamedTuple):
    name: str
    max_bytes: int
    seconds: float | None
    """For how long a record is kept after it was written or renewed. None is for ever."""
    share: float = 1
    """What an owner may keep of the bytes that the others leave. Spare records do not count."""


class Record(NamedTuple):
    name: str
    parts: Mapping[str, bytes]
    """A reader gets only those that it asks for."""
    parent: str = ""
    """The record that this one continues."""

    @property
    def size(self) -> int:
        return OVERHEAD + sum(map(len, self.parts.values()))


class Query(NamedTuple):
    names: Sequence[str]
    parts: Sequence[str] | None
    """None asks for all."""
    max_bytes: int
    """It ends before the record that would go over this, unless that is the first."""
    follows_parents: bool = False
    renews: bool = False
    """Among spare records that are renewed together, those found last are removed first."""


class Amendment(NamedTuple):
    """Parts for a record, which keeps its others. It is made if it does not exist."""

    record: Record
    expected: Mapping[str, bytes] = {}
    """Nothing changes unless these parts are so. One that is absent counts as empty."""
    max_bytes: int | None = None
    """The size that the record may reach."""
    is_spare: bool = False
    """A record is spare for as long as all its amendments are."""
    is_vital: bool = False
    """A small write, which is made even if the store's own memory is full."""


class Written(NamedTuple):
    outcome: Literal["done", "conflict", "full"]
    displaced: int = 0
    """The spare records that made way for it."""


class Scan(NamedTuple):
    owner: str | None
    """None is every owner."""
    parts: Sequence[str]
    most: int
    before: int = 2**53


class Listed(NamedTuple):
    place: int
    """A record that was made later has a higher one."""
    owner: str
    record: Record | None
    """None if it has expired."""


class Records(ABC):
    """An owner's name has no space. The methods raise `StoreFailed` while the store is down."""

    @abstractmethod
    async def amend(self, collection: Collection, owner: str, amendment: Amendment) -> Written:
        """Renews the record too. If there is no room, nothing changes."""

    @abstractmethod
    async def room(self, collection: Collection, owner: str) -> int:
        """The bytes that are left of the owner's share."""

    @abstractmethod
    async def read(self, collection: Collection, owner: str, query: Query) -> list[Record]:
        """Those that exist, in one visit: the named ones in order, and then their ancestors."""

    @abstractmethod
    async def delete(self, collection: Collection, owner: str, name: str) -> bool:
        """Returns whether it existed."""

    @abstractmethod
    async def scan(self, collection: Collection, scan: Scan) -> list[Listed]:
        """The last ones made come first."""

    @abstractmethod
    async def owners(self, collection: Collection, name: str) -> list[str]:
        """Those who have a record of that name."""

    @abstractmethod
    async def lift_ends(self, collection: Collection) -> bool:
        """Keeps for ever some records that were written with an end. Returns whether it did."""

    @abstractmethod
    async def sweep(self) -> bool:
        """Removes some expired records of any collection. Returns whether there were any."""
