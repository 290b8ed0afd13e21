"""Where a key stands with its quotas, as OpenAI's headers."""

import math

from tokenway.gateway.quotas import Admission

_NAMES = {
    unit: [f"x-ratelimit-{part}-{unit}" for part in ("limit", "remaining", "reset")]
    for unit in ("requests", "tokens")
}


def rate_limit_headers(admission: Admission) -> dict[str, str]:
    """Of two quotas on tokens, they show the one with less left, or else the later reset."""
    shown: dict[str, tuple[int, float, int]] = {}
    for limit, (value, seconds_left, _) in zip(admission.limits, admission.readings, strict=True):
        state = (max(0, limit.amount - value), -seconds_left, limit.amount)
        if state < shown.setdefault(limit.unit, state):
            shown[limit.unit] = state
    headers = {}
    for unit, (left, minus_seconds, amount) in shown.items():
        limit_name, remaining_name, reset_name = _NAMES[unit]
        headers[limit_name], headers[remaining_name] = f"{amount}", f"{left}"
        headers[reset_name] = _duration(math.ceil(-minus_seconds))
    return headers


def _duration(seconds: int) -> str:
    if seconds < 60:
        return f"{seconds}s"
    hours = f"{seconds // 3600}h" if seconds >= 3600 else ""
    return f"{hours}{seconds // 60 % 60}m{seconds % 60}s"
