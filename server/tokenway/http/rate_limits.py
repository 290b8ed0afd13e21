"""A key's allowances as OpenAI's headers."""

import math
from collections.abc import Sequence

from tokenway.gateway.quotas import Allowance


def rate_limit_headers(allowances: Sequence[Allowance]) -> dict[str, str]:
    """Of two quotas on tokens, they show the one with less left."""
    headers = {}
    for each in sorted(allowances, key=lambda each: (-each.remaining, each.seconds_left)):
        headers[f"x-ratelimit-limit-{each.unit}"] = str(each.limit)
        headers[f"x-ratelimit-remaining-{each.unit}"] = str(each.remaining)
        headers[f"x-ratelimit-reset-{each.unit}"] = _duration(math.ceil(each.seconds_left))
    return headers


def _duration(seconds: int) -> str:
    hours, minutes = seconds // 3600, seconds // 60 % 60
    return f"{hours}h" * bool(hours) + f"{minutes}m" * (seconds >= 60) + f"{seconds % 60}s"
