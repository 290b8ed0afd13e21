"""What every store is. Its methods raise `StoreFailed` while it cannot be used."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping, Sequence
from typing import NamedTuple

from tokenway.core.errors import SetupError
from tokenway.gateway.store.records import Records

VERSION = 1
HOUR = 3600
"""Usage is kept by the hour for ever, and by the second for this hour and the last."""
END_OF_TIME = 2**35
"""A second in the year 3058."""


class Increment(NamedTuple):
    counter: str
    amount: int
    limit: int
    seconds: float
    """How long the counter lives, if this increment starts it."""


class Change(NamedTuple):
    increments: Sequence[Increment]
    is_conditional: bool = False
    """If so, nothing is added when one of the counters has reached its limit."""


class Reading(NamedTuple):
    value: int
    seconds_left: float


class Counted(NamedTuple):
    is_added: bool
    readings: Sequence[Reading]


class Totals(NamedTuple):
    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def plus(self, other: Sequence[int], sign: int = 1) -> "Totals":
        return Totals(*(own + sign * more for own, more in zip(self, other, strict=True)))


UsageRows = Mapping[tuple[str, str], Totals]
"""By the key's name and the model's."""


class Store(ABC):
    """It keeps running totals of usage, so that a period of any length takes two look-ups."""

    kind: str
    is_shared: bool
    """Whether other processes may write to it."""
    records: Records

    @abstractmethod
    async def open(self) -> None:
        """Raises `SetupError` for a fault that waiting will not mend."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def count(self, changes: Sequence[Change]) -> list[Counted]:
        """Applies the changes in order, with no other process in between."""

    @abstractmethod
    async def add_usage(self, rows: UsageRows, second: int) -> None:
        """After a failure, the next call must have the same rows. They then count once.

        Totals only grow with time, so a row that comes after a later one takes that one's second.
        """

    @abstractmethod
    async def usage_before(self, second: int) -> UsageRows: ...


def check_version(found: object, where: str) -> None:
    if str(found) != str(VERSION):
        raise SetupError(
            f"{where} has the format {found}, and this release reads {VERSION}. "
            "Upgrade tokenway, or give --store another place."
        )


def apply(change: Change, counters: MutableMapping[str, tuple[int, float]], now: float) -> Counted:
    """`counters` has each one's value and the time at which it ends."""
    states = []
    for increment in change.increments:
        value, end = counters.get(increment.counter, (0, 0))
        states.append((value, end) if now < end else (0, now + increment.seconds))
    pairs = list(zip(change.increments, states, strict=True))
    if change.is_conditional and any(value >= each.limit for each, (value, _) in pairs):
        return Counted(False, [Reading(value, end - now) for value, end in states])
    readings = []
    for increment, (value, end) in pairs:
        counters[increment.counter] = (value := max(0, value + increment.amount), end)
        readings.append(Reading(value, end - now))
    return Counted(True, readings)
