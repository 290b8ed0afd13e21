"""A key's quotas as counters. A minute starts with its first request, and a day at midnight UTC."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from tokenway.config.keys import Key, Quota
from tokenway.core.errors import Overloaded
from tokenway.gateway.store.base import Change, Counted, Increment

_MINUTE, _DAY = 60, 86_400


class Allowance(NamedTuple):
    """Where a key stands with one of its quotas."""

    quota: str
    limit: int
    remaining: int
    seconds_left: float

    @property
    def unit(self) -> str:
        return self.quota.partition("_")[0]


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
            f"The key {key.name!r} has reached its limit of {spent.limit} "
            f"{spent.quota.replace('_', ' ')}. Try again in {self.retry_after}s."
        )


def _limits(key: Key) -> list[tuple[str, int]]:
    return [(quota, limit) for quota, limit in zip(Quota._fields, key.quota, strict=True) if limit]


def _increment(key: Key, quota: str, limit: int, amount: int) -> Increment:
    seconds = _DAY - time.time() % _DAY if quota.endswith("day") else _MINUTE
    return Increment(f"{quota}:{key.name}", amount, limit, seconds)


def charge(key: Key, prompt_tokens: int) -> Change:
    """A request gets in while anything is left: how long its reply will be is not known."""
    increments = [
        _increment(key, quota, limit, prompt_tokens if quota.startswith("tokens") else 1)
        for quota, limit in _limits(key)
    ]
    return Change(increments, is_conditional=True)


def correction(key: Key, tokens: int) -> Change:
    """For what a request used beyond its admission."""
    limits = [(quota, limit) for quota, limit in _limits(key) if quota.startswith("tokens")]
    return Change([_increment(key, quota, limit, tokens) for quota, limit in limits if tokens])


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
    found = [
        Allowance(quota, limit, max(0, limit - reading.value), reading.seconds_left)
        for (quota, limit), reading in zip(_limits(key), admitted.readings, strict=True)
    ]
    if not admitted.is_added:
        raise OverQuota(key, found)
    return found
