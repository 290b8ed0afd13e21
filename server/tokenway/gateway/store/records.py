"""Records that are bounded in bytes and in time, each of which only its owner can find.

When a collection is full, the owner who holds most of it loses its least recently used record.
So no owner is pushed below an equal share, however much another one writes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

OVERHEAD = 512
"""The bytes that a record counts for its names and its places in the indexes."""
SWEPT_PER_WRITE = 64
"""So that one write does not pay for all that expired since the last."""


class Collection(NamedTuple):
    name: str
    max_bytes: int
    seconds: float
    """For how long a record is kept after it was written or renewed."""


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
    """Among records that are renewed together, those that were found last are removed first."""


class Amendment(NamedTuple):
    """Parts for a record, which keeps its others. It is made if it does not exist."""

    record: Record
    expected: Mapping[str, bytes] = {}
    """Nothing changes unless these parts are so. One that is absent counts as empty."""
    max_bytes: int | None = None
    """The size that the record may reach."""


Outcome = Literal["done", "conflict", "full"]


class Scan(NamedTuple):
    owner: str | None
    """None is every owner."""
    parts: Sequence[str]
    most: int
    before: int = 2**53


class Listed(NamedTuple):
    place: int
    """A record that was made later has a higher one."""
    record: Record | None
    """None if it has expired."""


class Records(ABC):
    """An owner's name has no space. The methods raise `StoreFailed` while the store is down."""

    @abstractmethod
    async def put(self, collection: Collection, owner: str, record: Record) -> bool:
        """Replaces any record of that name. Returns whether there was room."""

    @abstractmethod
    async def read(self, collection: Collection, owner: str, query: Query) -> list[Record]:
        """Those that exist, in one visit: the named ones in order, and then their ancestors."""

    @abstractmethod
    async def delete(self, collection: Collection, owner: str, name: str) -> bool:
        """Returns whether it existed."""

    @abstractmethod
    async def amend(self, collection: Collection, owner: str, amendment: Amendment) -> Outcome:
        """Renews the record too. If there is no room, the record stays as it was."""

    @abstractmethod
    async def scan(self, collection: Collection, scan: Scan) -> list[Listed]:
        """The last ones made come first. It is for collections that only `amend` writes to."""

    @abstractmethod
    async def owners(self, collection: Collection, name: str) -> list[str]:
        """Those who have a record of that name."""
