"""`GET /v1/usage`."""

import math
import re
import time
from datetime import UTC, datetime
from typing import Annotated

from fastapi import FastAPI, Query, Request, Response

from tokenway.core import metrics
from tokenway.core.errors import InvalidRequest, UnsupportedParameter
from tokenway.gateway.gateway import Gateway
from tokenway.http.json_response import json_response
from tokenway.http.request import STATE, RequestState
from tokenway.store.base import END_OF_TIME, HOUR

Time = Annotated[str | None, Query(description="Unix seconds or ISO 8601, in UTC by default.")]


def _seconds(text: str, name: str) -> float:
    try:
        if re.fullmatch(r"\d+(\.\d+)?", text):
            seconds = float(text)
        else:  # The + of an offset arrives as a space unless it was escaped.
            moment = datetime.fromisoformat(re.sub(r"(:\d\d(?:\.\d+)?) (?=\d\d)", r"\1+", text))
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds <= END_OF_TIME:  # A later time was meant as milliseconds.
        raise InvalidRequest(
            f"`{name}` must be Unix seconds, or a time like 2026-01-31T12:00Z.", name
        )
    return seconds


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    @app.get("/v1/usage")
    async def usage(request: Request, since: Time = None, until: Time = None) -> Response:
        """What ended from `since` to before `until`: a key's own, or all for an admin."""
        state: RequestState = request.scope[STATE]
        for name in request.query_params.keys() - {"since", "until"}:
            raise UnsupportedParameter("This route takes only `since` and `until`.", name[:64])
        for name in ("since", "until"):
            if len(request.query_params.getlist(name)) > 1:
                raise InvalidRequest(f"`{name}` is given twice.", name)
        period = {
            "since": 0 if since is None else math.floor(_seconds(since, "since")),
            "until": END_OF_TIME if until is None else math.ceil(_seconds(until, "until")),
        }
        if period["since"] > period["until"]:
            raise InvalidRequest("`since` is after `until`.", "since")
        now = int(time.time())
        for name, second in period.items():
            if second < now - now % HOUR - HOUR and second % HOUR:  # Only whole hours are left.
                period[name] -= second % HOUR
                state.notes.setdefault("adjusted", []).append(name)
                metrics.ADJUSTED.labels(name, "").inc()
        rows = await gateway.ledger.usage(**period)
        holders = gateway.ledger.holders
        data = [
            {"key": holders.label(holder), "model": model, **totals._asdict()}
            for (holder, model), totals in rows.items()
            if state.caller.key.is_admin or holder == holders.id_of(state.caller.key)
            if state.caller.model in (None, model)
        ]
        covered = {"since": period["since"], "until": None if until is None else period["until"]}
        return json_response({"object": "list", **covered, "data": data})
