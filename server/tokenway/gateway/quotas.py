"""A key's quotas as counters. A minute starts with its first request, and a day at midnight UTC."""

import math
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tokenway.config.keys import Quota
from tokenway.core.errors import Overloaded
from tokenway.gateway.store.base import Change, Increment, Reading

_MINUTE, _DAY = 60, 86_400


class Limit(NamedTuple):
    """One of a key's quotas."""

    quota: str
    amount: int
    unit: str
    is_daily: bool
    counter: str

    def increment(self, amount: int) -> Increment:
        seconds = _DAY - time.time() % _DAY if self.is_daily else _MINUTE
        return Increment(self.counter, amount, self.amount, seconds)


class Admission(NamedTuple):
    """What a request asked for, and where that left its key at the monotonic time `at`."""

    prompt_tokens: int
    limits: Sequence[Limit]
    readings: Sequence[Reading]
    """One for each limit."""
    at: float


class OverQuota(Overloaded):
    def __init__(self, key_name: str, refused: Admission) -> None:
        pairs = zip(refused.limits, refused.readings, strict=True)
        seconds, spent = max((r.seconds_left, each) for each, r in pairs if r.value >= each.amount)
        self.refused = refused
        self.retry_after = math.ceil(seconds)
        super().__init__(
            f"The key {key_name!r} has reached its limit of {spent.amount} "
            f"{spent.quota.replace('_', ' ')}. Try again in {self.retry_after}s."
        )


@lru_cache(maxsize=16_384)  # Every request asks, and a reload may bring new keys.
def limits_of(key_name: str, quota: Quota) -> Sequence[Limit]:
    return tuple(
        Limit(name, amount, name.partition("_")[0], name.endswith("day"), f"{name}:{key_name}")
        for name, amount in quota._asdict().items()
        if amount
    )


def charge(limits: Sequence[Limit], prompt_tokens: int) -> Change:
    """A request gets in while anything is left: how long its reply will be is not known."""
    increments = [each.increment(prompt_tokens if each.unit == "tokens" else 1) for each in limits]
    return Change(increments, is_conditional=True)


def correction(admission: Admission, tokens: int) -> Change:
    """For a request that used this many tokens in all."""
    more = tokens - admission.prompt_tokens
    limits = admission.limits if more else ()
    return Change([each.increment(more) for each in limits if each.unit == "tokens"])


def refund(admission: Admission) -> Change:
    """Nothing goes back to a later minute or day than the one that was charged."""
    charged = charge(admission.limits, admission.prompt_tokens).increments
    pairs = zip(charged, admission.readings, strict=True)
    seconds_ago = time.monotonic() - admission.at
    return Change(
        [each._replace(amount=-each.amount) for each, r in pairs if seconds_ago < r.seconds_left]
    )
