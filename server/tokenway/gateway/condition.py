"""Whether requests can be served just now, for `/status`. It asks, since an idle gateway would not
notice a change, and it waits only so long, since what it asks may hang.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from tokenway.core.conversation import Json
from tokenway.core.errors import StoreFailed, StoreFull
from tokenway.engines.base import Engine
from tokenway.gateway.callers import Caller
from tokenway.gateway.gateway import Gateway
from tokenway.sessions.session import Name

State = Literal["serving", "degraded", "paused", "failing"]

_SECONDS = 1.5
_WITHOUT_STORE = "no response is stored, and each process counts quotas by itself."
_RECORDED_FAIL = {
    "off": "Chats are answered, but",
    "sessions": "Every request in a session fails. Other chats are answered, but",
    "all": "Every request that generates fails, since it cannot be recorded. Also,",
}
_questions: dict[Engine, asyncio.Task[bool]] = {}
"""Those without an answer. An engine in a long step is not asked again meanwhile."""


class Condition(NamedTuple):
    is_store_up: bool
    store_problem: str | None
    """What fails for the caller because of the store."""
    fails_all: bool
    paused: Mapping[Engine, bool | None]
    """None for an engine that is too busy to tell."""

    def state(self, models: Sequence[Json]) -> State:
        up = [model for model in models if not model["problem"]]
        if self.fails_all or (models and not up):
            return "failing"
        if up and all(model["paused"] for model in up):
            return "paused"
        parts = [*models, *(replica for model in models for replica in model["replicas"])]
        is_any_out = any(part["problem"] or part["paused"] for part in parts)
        return "degraded" if is_any_out or self.store_problem else "serving"


async def condition_of(gateway: Gateway, caller: Caller) -> Condition:
    engines = list({model.pipeline.engine for model in gateway.catalogue.visible(caller)})
    is_up, lack_of_room, paused = await asyncio.gather(
        gateway.ledger.probe(),
        _lack_of_room(gateway, caller),
        asyncio.gather(*map(_is_paused, engines)),
    )
    record = gateway.sessions.settings.record
    outage = f"The store takes no writes. {_RECORDED_FAIL[record]} {_WITHOUT_STORE}"
    problem = lack_of_room if is_up else outage
    fails_all = record == "all" and not is_up
    return Condition(is_up, problem, fails_all, dict(zip(engines, paused, strict=True)))


async def _lack_of_room(gateway: Gateway, caller: Caller) -> str | None:
    if (sessions := gateway.sessions).settings.record == "off":
        return None
    with suppress(StoreFailed, TimeoutError):  # The probe tells of those.
        try:
            name = Name(sessions.holders.id_of(caller.key), "")
            await asyncio.wait_for(sessions.check_room(name), _SECONDS)
        except StoreFull as error:
            return f"A new session is refused. {error.message}"
    return None


async def _is_paused(engine: Engine) -> bool | None:
    if engine.problem():
        return False
    if engine not in _questions:
        _questions[engine] = asyncio.create_task(engine.holds_requests())
        _questions[engine].add_done_callback(lambda _: _questions.pop(engine))
    answered, _ = await asyncio.wait([question := _questions[engine]], timeout=_SECONDS)
    return question.result() if answered and not question.exception() else None
