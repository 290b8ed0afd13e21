"""Shares out requests among the replicas behind `--upstream`, and says what a failure means.

Each call is one try on one replica. `pipeline/retries.py` makes the next.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from tokenway.core import metrics
from tokenway.core.conversation import Json
from tokenway.core.errors import (
    Aborted,
    Declined,
    GenerationFailed,
    Interrupted,
    Overloaded,
    Paused,
    Quarantined,
    ReplicaLost,
    TokenwayError,
    Unavailable,
)
from tokenway.core.sampling import Sampling
from tokenway.engines.base import (
    Engine,
    EngineRequest,
    PoolingRequest,
    ReplicaState,
    RequestGroup,
    Step,
    Vector,
)
from tokenway.engines.checkpoints import Checkpoints
from tokenway.engines.control import Command
from tokenway.engines.replicas.control import Control
from tokenway.engines.replicas.dialect import (
    ErrorReply,
    ImpossibleIds,
    Misinformed,
    NotReached,
)
from tokenway.engines.replicas.losses import MOST_LOSSES, Losses, Placement, Progress
from tokenway.engines.replicas.members import SOONEST_RECHECK, Members
from tokenway.engines.replicas.replica import Replica
from tokenway.engines.routing.ranks import Ticket
from tokenway.engines.routing.router import Router

AnyRequest = EngineRequest | PoolingRequest


class Pool(Engine):
    takes_images = True
    takes_pairs_as_text = True
    """vLLM's server takes no ids for a pair."""

    async def start(self) -> None:
        self._router = Router()
        self._losses = Losses(self.settings.quarantine)
        self._placements: WeakKeyDictionary[RequestGroup, Placement] = WeakKeyDictionary()
        self._running: dict[str, Replica] = {}
        """By the id of each request."""
        self._wound_up: set[str] = set()
        self._members = Members(
            self.settings,
            self.model_format,
            self._note_context_length,
            is_controlled=self.is_controlled,
        )
        self._control = Control(self._members, Checkpoints(self.settings, self.model_format.files))
        self._keeping_up = asyncio.create_task(self._control.keep_up(self.settings.health_interval))
        await self._members.first_check()

    async def wait_until_known(self) -> None:
        if self.problem():
            await self._members.first_check(self.settings.health_timeout)

    def _note_context_length(self, length: int) -> None:
        self.context_length = length

    async def close(self) -> None:
        self._keeping_up.cancel()
        await self._members.close()
        self._losses.close()

    @property
    def alive(self) -> bool:
        return True

    @property
    def adapters(self) -> Mapping[str, str]:
        return self._members.adapters

    def problem(self) -> str | None:
        return self._members.problem()

    def shortfalls(self, sampling: Sampling, *, has_grammar: bool) -> dict[str, str]:
        """Those of any replica, since a request may come to each."""
        found: dict[str, str] = {}
        for replica in self._members.in_rotation():
            found |= replica.dialect.shortfalls(sampling, has_grammar=has_grammar)
        return found

    def replicas(self) -> Sequence[ReplicaState]:
        return self._members.states()

    async def holds_requests(self) -> bool:
        return {replica.is_paused for replica in self._members.in_rotation()} == {True}

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        (replica, ticket), inbox = await self._place(request), None
        try:
            with ticket, self._running_on(replica, request):
                async with replica.dialect.stream(request, ticket.rank.number) as inbox:
                    async for step in inbox:
                        ticket.begin()
                        yield step
        except (Interrupted, Overloaded) as error:
            if not (isinstance(error, Aborted) and request.id in self._wound_up):
                progress = Progress(len(request.prompt), inbox.tokens if inbox else 0)
                raise await self._judge(error, request, replica, progress) from error
        finally:
            self._wound_up.discard(request.id)

    async def wind_up(self, request: EngineRequest) -> bool:
        self._wound_up.add(request.id)
        return await self._running[request.id].dialect.wind_up(request)

    async def pool(self, request: PoolingRequest) -> Sequence[Vector]:
        replica, ticket = await self._place(request)
        try:
            with ticket, self._running_on(replica, request):
                return await replica.dialect.pool(request)
        except (Interrupted, Overloaded) as error:
            raise await self._judge(error, request, replica, Progress()) from error

    async def control(self, command: Command) -> Any:
        return await self._control.send(command)

    async def load_weights(self, path: str, version: str) -> Json:
        return await self._control.load_weights(path, version)

    async def _place(self, request: AnyRequest) -> tuple[Replica, Ticket]:
        ranks = {
            rank: r
            for r in await self._candidates(request)
            for rank in r.ranks.current(r.dialect.ranks, life=(r.well_since, r.weight_version))
        }
        ticket = self._router.place(request, ranks)
        return ranks[ticket.rank], ticket

    async def _candidates(self, request: AnyRequest) -> list[Replica]:
        """Waits while the only replicas left are paused, and raises if none is."""
        placement = self._placements.setdefault(request.group, Placement())
        declined = {f.replica: f for f in request.failures if isinstance(f, Declined)}
        while True:
            in_rotation, losses = self._members.in_rotation(), self._losses.of(request.group)
            allowed = placement.allowed(in_rotation, losses)
            if len(losses) >= MOST_LOSSES and not allowed:
                raise self._barred(placement, len(losses))
            adapter = request.adapter
            able = _able_to_serve(request, in_rotation)
            left = [r for r in able if r.name in allowed and r.name not in declined]
            if awake := [replica for replica in left if not replica.is_paused]:
                trusted = [replica for replica in awake if not replica.suspected.is_set()]
                return trusted or awake
            refusals = [failure.outcome(failure.message) for failure in declined.values()]
            full = next((error for error in refusals if isinstance(error, Overloaded)), None)
            if full or not left:
                cause = full or placement.error or next(iter(refusals), None)
                lack = "can take the request" if able else f"that is up has the adapter {adapter!r}"
                raise cause or Unavailable(self.problem() or f"No replica {lack}.")
            await asyncio.sleep(SOONEST_RECHECK)

    @contextmanager
    def _running_on(self, replica: Replica, request: AnyRequest) -> Iterator[None]:
        if request.failures and request.failures[-1].replica != replica.name:
            metrics.FAILOVERS.labels(self.settings.name).inc()
        if replica.name not in request.group.replicas:
            request.group.replicas.append(replica.name)
        running = self._placements[request.group].running
        self._running[request.id] = replica
        replica.in_flight += 1
        running[replica.name] += 1
        try:
            yield
        finally:
            del self._running[request.id]
            replica.in_flight -= 1
            running[replica.name] -= 1

    async def _judge(
        self, error: TokenwayError, request: AnyRequest, replica: Replica, progress: Progress
    ) -> Interrupted:
        """Notes what a failed try says of the replica, and returns what it means for the next."""
        message, name = error.message, replica.name
        if isinstance(error, Overloaded):
            return Aborted(message) if progress.tokens else Declined(message, name, Overloaded)
        if isinstance(error, Misinformed):
            return Aborted(message, name)
        replica.suspected.set()
        if isinstance(error, NotReached):
            return Declined(message, name, Unavailable)
        if isinstance(error, Aborted):
            return Aborted(message)
        if isinstance(error, Paused):
            replica.is_paused = True
            return Interrupted(message)
        placement = self._placements[request.group]
        # Noted before the replica is checked, since the client may leave and send it again.
        placement.error = ReplicaLost(message)
        if replica.is_listed or not replica.is_leaving:  # Otherwise its end was decided before.
            since, fleet = time.time(), len({replica, *self._members.in_rotation()})
            self._losses.add(request.group, replica, fleet, progress)
            placement.failed.add(name)
            if isinstance(error, ImpossibleIds):
                replica.exclude(message)
            elif isinstance(error, ErrorReply) and await replica.is_well():
                self._losses.withdraw(request.group, name, since)
                placement.error = GenerationFailed(message)
        return Interrupted(message, name, type(placement.error))

    def _barred(self, placement: Placement, losses: int) -> TokenwayError:
        message = (
            f"{losses} replicas were lost while they ran this request, so it is refused for "
            f"up to {self._losses.seconds:g} s (--quarantine). A changed request is taken."
        )
        error = ReplicaLost(message) if placement.error else Quarantined(message)
        error.should_retry = False
        return error


def _able_to_serve(request: AnyRequest, replicas: Sequence[Replica]) -> list[Replica]:
    """Raises if none is, and the request is the cause."""
    able = [r for r in replicas if not request.adapter or request.adapter in r.adapters]
    if isinstance(request, PoolingRequest):
        return able
    refusals = {replica: replica.dialect.refusal(request) for replica in able}
    if able and None not in refusals.values():
        raise next(filter(None, refusals.values()))
    return [replica for replica in able if refusals[replica] is None]
