"""A key's quotas as counters. A minute starts with its first request, and a day at midnight UTC."""

import math
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tokenway.config.keys import Key, Quota
from tokenway.core.errors import Overloaded
from tokenway.gateway.store.base import Change, Counted, Increment

_MINUTE, _DAY = 60, 86_400


class Limit(NamedTuple):
    """One of a key's quotas."""

    quota: str
    amount: int
    unit: str
    is_daily: bool
    counter: str


class Allowance(NamedTuple):
    """Where a key stands with one of its quotas."""

    limit: Limit
    remaining: int
    seconds_left: float


class Admission(NamedTuple):
    """What a request was charged, and where that left its key at the monotonic time `at`."""

    prompt_tokens: int
    allowances: list[Allowance]
    at: float


class OverQuota(Overloaded):
    def __init__(self, key: Key, allowances: Sequence[Allowance]) -> None:
        spent = max((a for a in allowances if not a.remaining), key=lambda a: a.seconds_left)
        self.allowances = allowances
        self.retry_after = math.ceil(spent.seconds_left)
        super().__init__(
            f"The key {key.name!r} has reached its limit of {spent.limit.amount} "
            f"{spent.limit.quota.replace('_', ' ')}. Try again in {self.retry_after}s."
        )


@lru_cache(maxsize=16_384)  # Every request asks, and a reload may bring new keys.
def limits(name: str, quota: Quota) -> Sequence[Limit]:
    return tuple(
        Limit(field, amount, field.partition("_")[0], field.endswith("day"), f"{field}:{name}")
        for field, amount in quota._asdict().items()
        if amount
    )


def _increments(key: Key, requests: int, tokens: int) -> list[Increment]:
    increments = []
    for _, limit, unit, is_daily, counter in limits(key.name, key.quota):
        seconds = _DAY - time.time() % _DAY if is_daily else _MINUTE
        amount = tokens if unit == "tokens" else requests
        increments.append(Increment(counter, amount, limit, seconds))
    return increments


def charge(key: Key, prompt_tokens: int) -> Change:
    """A request gets in while anything is left: how long its reply will be is not known."""
    return Change(_increments(key, 1, prompt_tokens), True)


def correction(key: Key, tokens: int) -> Change:
    """For what a request used beyond its admission."""
    return Change([each for each in _increments(key, 0, tokens) if each.amount])


def refund(key: Key, admission: Admission) -> Change:
    """Nothing goes back to a later minute or day than the one that was charged."""
    charged = charge(key, admission.prompt_tokens).increments
    pairs = zip(charged, admission.allowances, strict=True)
    seconds_ago = time.monotonic() - admission.at
    return Change(
        [each._replace(amount=-each.amount) for each, a in pairs if seconds_ago < a.seconds_left]
    )


def allowances(key: Key, admitted: Counted) -> list[Allowance]:
    """Raises `OverQuota` if the request was not let in."""
    pairs = zip(limits(key.name, key.quota), admitted.readings, strict=True)
    found = [
        Allowance(limit, max(0, limit.amount - value), seconds_left)
        for limit, (value, seconds_left) in pairs
    ]
    if not admitted.is_added:
        raise OverQuota(key, found)
    return found
