"""What every store is. Its methods raise `StoreFailed` while it cannot be used."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(slots=True)
class Counter:
    value: int = 0
    end: float = 0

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


class DatedUsage(NamedTuple):
    """Totals only grow with time, so a row that comes after a later one takes that one's second."""

    rows: UsageRows
    second: int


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
    async def count(
        self, changes: Sequence[Change], usage: DatedUsage | None = None
    ) -> list[Counted]:
        """Applies the changes in order and adds the usage, with no other process in between.

        After a failure, the next usage must be the same. It then counts once.
        """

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
    for name, _, limit, _ in increments if is_conditional else ():
        if counters[name].value >= limit and now < counters[name].end:
            return Counted(False, [_read(each, counters, now) for each in increments])
    readings = []
    for name, amount, _, seconds in increments:
        counter = counters[name]
        if now >= counter.end:
            counter.restart(now + seconds)
        counter.value = max(0, counter.value + amount)
        readings.append(Reading(counter.value, counter.end - now))
    return Counted(True, readings)


def _read(increment: Increment, counters: Mapping[str, Counter], now: float) -> Reading:
    counter = counters[increment.counter]
    if now >= counter.end:
        return Reading(0, increment.seconds)
    return Reading(counter.value, counter.end - now)
