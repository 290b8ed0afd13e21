"""What every store is: it keeps counts, usage and records.

Records are bounded in bytes and in time, and only its owner can find one. A record is kept for all
of its time. When there is no room, the new write is refused. The exception is a spare record, which
makes way: the owner with most of those loses its least recently used.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tokenway.core.errors import SetupError

VERSION = 3
HOUR = 3600
"""Usage is kept by the hour for ever, and by the second for this hour and the last."""
END_OF_TIME = 2**35
"""A second in the year 3058."""
HOLD_SECONDS = 60
"""What a process holds lapses so long after its last visit, since it may have been killed."""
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
    closes: bool = False
    """It puts the record at the end of the closed ones, unless it is among them."""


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
    closed_after: int | None = None
    """With it, only the closed records are listed, from this place on in the order of closing.

    Such a place is higher than any before it, whatever the clock does. It is also no lower than the
    store's time in microseconds, so that it stays so in a store that has lost its last writes.
    """


class Listed(NamedTuple):
    place: int
    """A record that was made, or closed, later has a higher one."""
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
        """The last ones made come first, or else the first ones closed."""

    @abstractmethod
    async def owners(self, collection: Collection, name: str) -> list[str]:
        """Those who have a record of that name."""

    @abstractmethod
    async def lift_ends(self, collection: Collection) -> bool:
        """Keeps for ever some records that were written with an end. Returns whether it did."""

    @abstractmethod
    async def sweep(self) -> bool:
        """Removes some expired records of any collection. Returns whether there were any."""


class Increment(NamedTuple):
    counter: str
    amount: int
    limit: int
    seconds: float
    """How long the counter lives, if this increment starts it."""
    held: int = 0
    """A change in what this process holds back for its running requests."""


class Change(NamedTuple):
    increments: Sequence[Increment]
    is_conditional: bool = False
    """If so, nothing is added when a counter, with what is held of it, has reached its limit."""


class Reading(NamedTuple):
    value: int
    seconds_left: float
    held_elsewhere: int = 0


class Counted(NamedTuple):
    is_added: bool
    readings: Sequence[Reading]


@dataclass(slots=True)
class Counter:
    value: int = 0
    end: float = 0
    held: int = 0
    held_elsewhere: int = 0
    """These two outlast the minute or the day, as a running request does."""

    def restart(self, end: float) -> None:
        self.value, self.end = 0, end


class Totals(NamedTuple):
    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def plus(self, other: Sequence[int], sign: int = 1) -> "Totals":
        return Totals(*(own + sign * more for own, more in zip(self, other, strict=True)))


UsageRows = Mapping[tuple[str, str], Totals]
"""By the key's name and the model's."""


Holds = Mapping[str, int]
"""By the counter's name."""
NO_HOLDS: Holds = {}


class DatedUsage(NamedTuple):
    """Totals only grow with time, so a row that comes after a later one takes that one's second."""

    rows: UsageRows
    second: int


class Store(ABC):
    """It keeps running totals of usage, so that a period of any length takes two look-ups.

    Its methods raise `StoreFailed` while it cannot be used.
    """

    kind: str
    is_shared: bool
    """Whether other processes may write to it."""
    is_on_disk: bool
    records: Records

    @abstractmethod
    async def open(self) -> None:
        """Migrates an older format. After a failure it is called again, to see if that is over.

        Raises `SetupError` for a fault that waiting will not mend.
        """

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def count(
        self, changes: Sequence[Change], usage: DatedUsage | None = None, holds: Holds = NO_HOLDS
    ) -> list[Counted]:
        """Applies the changes in order and adds the usage, with no other process in between.

        `holds` is all that this process holds before the changes.
        """

    async def outcome_of_failure(self) -> Sequence[bool] | None:
        """Which changes the last `count` added, though it raised. None if it had no effect.

        From here on it cannot have one.
        """
        return None

    @abstractmethod
    async def usage_before(self, second: int) -> UsageRows: ...


def check_version(found: object, where: str) -> None:
    if str(found) != str(VERSION):
        raise SetupError(
            f"{where} has the format {found}, and this release reads {VERSION}. "
            "Upgrade tokenway, or give --store another place."
        )


def apply(change: Change, counters: Mapping[str, Counter], now: float) -> Counted:
    increments, is_conditional = change
    for name, _, limit, _, _ in increments if is_conditional else ():
        counter = counters[name]
        if counter.value * (now < counter.end) + counter.held + counter.held_elsewhere >= limit:
            return Counted(False, [_read(each, counters, now) for each in increments])
    readings = []
    for name, amount, _, seconds, held in increments:
        counter = counters[name]
        if now >= counter.end:
            counter.restart(now + seconds)
        counter.value = max(0, counter.value + amount)
        counter.held += held
        readings.append(Reading(counter.value, counter.end - now, counter.held_elsewhere))
    return Counted(True, readings)


def _read(increment: Increment, counters: Mapping[str, Counter], now: float) -> Reading:
    counter = counters[increment.counter]
    if now >= counter.end:
        return Reading(0, increment.seconds, counter.held_elsewhere)
    return Reading(counter.value, counter.end - now, counter.held_elsewhere)
