"""A key's quotas as counters. A minute starts with its first request, and a day at midnight UTC."""

import math
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tokenway.config.keys import Quota
from tokenway.core.errors import Overloaded
from tokenway.store.base import Change, Increment, Reading

_MINUTE, _DAY = 60, 86_400
_OUTPUT_OF_A_MINUTE = 4096
"""About what an engine generates for one choice in that time."""


class Limit(NamedTuple):
    """One of a key's quotas."""

    quota: str
    amount: int
    unit: str
    is_daily: bool
    counter: str

    def increment(self, amount: int, held: int = 0) -> Increment:
        seconds = _DAY - time.time() % _DAY if self.is_daily else _MINUTE
        return Increment(self.counter, amount, self.amount, seconds, held)


class Demand(NamedTuple):
    """What a request is known to use when it starts, and what more it may."""

    prompt_tokens: int
    reply_limits: Sequence[int | None] = ()
    """One for each choice. None is no limit."""

    def held_of(self, limit: Limit) -> int:
        """It counts while the request runs, so that those beside it cannot spend the same."""
        if limit.unit != "tokens":
            return 0
        longest = limit.amount if limit.is_daily else _OUTPUT_OF_A_MINUTE
        outputs = (longest if most is None else min(most, longest) for most in self.reply_limits)
        return min(limit.amount, sum(outputs))

    def charged_to(self, limit: Limit) -> int:
        return self.prompt_tokens if limit.unit == "tokens" else 1


class Admission(NamedTuple):
    """What a request asked for, and where that left its key at the monotonic time `at`."""

    demand: Demand
    limits: Sequence[Limit]
    readings: Sequence[Reading]
    """One for each limit."""
    at: float


class OverQuota(Overloaded):
    def __init__(self, key_name: str, refused: Admission) -> None:
        self.refused = refused
        pairs = zip(refused.limits, refused.readings, strict=True)
        if spent := [(r.seconds_left, each) for each, r in pairs if r.value >= each.amount]:
            seconds, limit = max(spent)
            self.retry_after = math.ceil(seconds)
            cause = f"has reached its limit of {_in_words(limit)}."
            advice = f"Try again in {self.retry_after}s."
        else:
            self.retry_after = 1
            limits = " or ".join(
                _in_words(each) for each in refused.limits if each.unit == "tokens"
            )
            cause = f"has requests running whose replies may use up the rest of its {limits}."
            advice = "Try again when one has ended, or send a lower `max_tokens` with them."
        super().__init__(f"The key {key_name!r} {cause} {advice}")


def _in_words(limit: Limit) -> str:
    return f"{limit.amount} {limit.quota.replace('_', ' ')}"


@lru_cache(maxsize=16_384)  # Every request asks, and a reload may bring new keys.
def limits_of(holder: str, quota: Quota) -> Sequence[Limit]:
    return tuple(
        Limit(name, amount, name.partition("_")[0], name.endswith("day"), f"{name}:{holder}")
        for name, amount in quota._asdict().items()
        if amount
    )


def charge(limits: Sequence[Limit], demand: Demand) -> Change:
    """A request gets in while anything is left: how long its reply will be is not known."""
    increments = [each.increment(demand.charged_to(each), demand.held_of(each)) for each in limits]
    return Change(increments, is_conditional=True)


def correction(admission: Admission, tokens: int) -> Change:
    """For a request that used this many tokens in all."""
    demand = admission.demand
    more, limits = tokens - demand.prompt_tokens, admission.limits
    increments = [e.increment(more, -demand.held_of(e)) for e in limits if e.unit == "tokens"]
    return Change([each for each in increments if each.amount or each.held])


def refund(admission: Admission) -> Change:
    """Nothing goes back to a later minute or day than the one that was charged."""
    demand, seconds_ago = admission.demand, time.monotonic() - admission.at
    increments = [
        each.increment(
            -demand.charged_to(each) * (seconds_ago < r.seconds_left), -demand.held_of(each)
        )
        for each, r in zip(admission.limits, admission.readings, strict=True)
    ]
    return Change([each for each in increments if each.amount or each.held])
