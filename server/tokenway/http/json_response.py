"""Responses that are sent in one piece: JSON of any size, and errors with their headers."""

import math
from typing import Any

from fastapi import Response

from tokenway.core.errors import TokenwayError
from tokenway.gateway.quotas import Admission, OverQuota
from tokenway.protocols.endpoints import error_body
from tokenway.protocols.long_json import dumps, dumps_long


def json_response(payload: Any) -> Response:
    return Response(dumps_long(payload), media_type="application/json")


def error_response(path: str, error: TokenwayError) -> Response:
    headers = {"retry-after": "1"} if error.status in (429, 503) else {}
    if isinstance(error, OverQuota):
        headers = {"retry-after": str(error.retry_after), **rate_limit_headers(error.refused)}
    if not error.should_retry:  # OpenAI's and Anthropic's SDKs obey this header.
        headers = {"x-should-retry": "false"}
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return Response(dumps(error_body(path, error)), error.status, headers, "application/json")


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
