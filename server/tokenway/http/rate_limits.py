"""A key's allowances as OpenAI's headers."""

import math
from collections.abc import Sequence

from tokenway.gateway.quotas import Allowance


def rate_limit_headers(allowances: Sequence[Allowance]) -> dict[str, str]:
    """Of two quotas on tokens, they show the one with less left."""
    shown: dict[str, Allowance] = {}
    for each in allowances:
        other = shown.setdefault(each.limit.unit, each)
        if (each.remaining, other.seconds_left) < (other.remaining, each.seconds_left):
            shown[each.limit.unit] = each
    headers = {}
    for unit, (limit, remaining, seconds_left) in shown.items():
        headers[f"x-ratelimit-limit-{unit}"] = f"{limit.amount}"
        headers[f"x-ratelimit-remaining-{unit}"] = f"{remaining}"
        headers[f"x-ratelimit-reset-{unit}"] = _duration(math.ceil(seconds_left))
    return headers


def _duration(seconds: int) -> str:
    if seconds < 60:
        return f"{seconds}s"
    hours = f"{seconds // 3600}h" if seconds >= 3600 else ""
    return f"{hours}{seconds // 60 % 60}m{seconds % 60}s"
