"""Shares out requests among the replicas behind `--upstream`, and moves those that fail."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

from tokenway.core import metrics
from tokenway.core.errors import (
    Aborted,
    GenerationFailed,
    Interrupted,
    Overloaded,
    Quarantined,
    ReplicaLost,
    TokenwayError,
    Unavailable,
)
from tokenway.engines.base import (
    EngineRequest,
    PoolingRequest,
    PushingEngine,
    Receiver,
    RequestGroup,
    Vector,
)
from tokenway.engines.inbox import Inbox
from tokenway.engines.replicas.connection import Connection
from tokenway.engines.replicas.losses import Losses, most_losses
from tokenway.engines.replicas.members import SOONEST_RECHECK, Members
from tokenway.engines.replicas.placement import Placement
from tokenway.engines.replicas.replica import Replica
from tokenway.engines.replicas.routing import pick
from tokenway.engines.replicas.wire import ErrorReply, ImpossibleIds, NotReached, Paused
from tokenway.engines.vllm_params import SharedGrammars, check_for_vllm
from tokenway.engines.xgrammar import structural_tag

T = TypeVar("T")


class Pool(PushingEngine):
    takes_images = True
    takes_pairs_as_text = True
    """vLLM's server takes no ids for a pair."""

    async def start(self) -> None:
        self._losses = Losses(self.settings.quarantine)
        self._placements: WeakKeyDictionary[RequestGroup, Placement] = WeakKeyDictionary()
        self._tags = SharedGrammars(lambda grammar: structural_tag(grammar, self.model.vocabulary))
        self._members = Members(self.settings, self.model, self._note_context_length)
        await self._members.first_check()

    async def wait_until_known(self) -> None:
        if self.problem():
            await self._members.first_check(self.settings.health_timeout)

    def _note_context_length(self, length: int) -> None:
        self.context_length = length

    async def close(self) -> None:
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

    async def push(self, request: EngineRequest, receiver: Receiver) -> None:
        check_for_vllm(request, self.model, self.context_length)
        inbox = Inbox(receiver, is_watched=request.is_watched)
        await self._run(
            request,
            lambda to: to.push(request, inbox, self._tags),
            inbox,
            is_failover=bool(request.avoid),
        )

    async def pool(self, request: PoolingRequest) -> Sequence[Vector]:
        return await self._run(request, lambda to: to.pool(request))

    async def _run(
        self,
        request: EngineRequest | PoolingRequest,
        send: Callable[[Connection], Awaitable[T]],
        inbox: Inbox | None = None,
        *,
        is_failover: bool = False,
    ) -> T:
        """Tries replicas until one delivers. After that, going on is the caller's decision."""
        placement = self._placements.setdefault(request.group, Placement())
        declined: dict[Replica, TokenwayError] = {}
        while True:
            replica = await self._choose(request, placement, declined)
            if is_failover:
                metrics.FAILOVERS.labels(self.settings.name).inc()
            is_failover = True
            if replica.name not in request.group.replicas:
                request.group.replicas.append(replica.name)
            replica.in_flight += 1
            placement.running[replica.name] += 1
            try:
                return await send(replica.connection)
            except Overloaded as error:
                if inbox and inbox.has_delivered:
                    raise Aborted(error.message) from error
                declined[replica] = error
            except Interrupted as error:
                replica.suspected.set()
                had_tokens = bool(inbox and inbox.has_delivered)
                if isinstance(error, NotReached):
                    declined[replica] = Unavailable(error.message)
                elif isinstance(error, Paused):
                    replica.is_paused = True
                elif isinstance(error, Aborted):
                    raise
                else:
                    await self._note_failure(request.group, placement, replica, error, had_tokens)
                if had_tokens:
                    raise
            finally:
                replica.in_flight -= 1
                placement.running[replica.name] -= 1

    async def _choose(
        self,
        request: EngineRequest | PoolingRequest,
        placement: Placement,
        declined: dict[Replica, TokenwayError],
    ) -> Replica:
        """Waits while the only replicas left are paused."""
        while True:
            in_rotation, losses = self._members.in_rotation(), self._losses.of(request.group)
            if len(losses) >= (most := most_losses(losses, in_rotation)):
                raise self._barred(placement, len(losses))
            adapter = request.adapter
            able = [r for r in in_rotation if not adapter or adapter in r.adapters]
            left = [r for r in placement.allowed(able, len(losses), most) if r not in declined]
            if awake := [replica for replica in left if not replica.is_paused]:
                return pick(placement.preferred(awake), request.affinity)
            full = next(
                (error for error in declined.values() if isinstance(error, Overloaded)), None
            )
            if full or not left:
                cause = full or placement.error or next(iter(declined.values()), None)
                lack = "can take the request" if able else f"that is up has the adapter {adapter!r}"
                raise cause or Unavailable(self.problem() or f"No replica {lack}.")
            await asyncio.sleep(SOONEST_RECHECK)

    def _barred(self, placement: Placement, losses: int) -> TokenwayError:
        message = (
            f"{losses} replicas were lost while they ran this request, so it is refused for "
            f"up to {self._losses.seconds:g} s (--quarantine). A changed request is taken."
        )
        error = ReplicaLost(message) if placement.error else Quarantined(message)
        error.should_retry = False
        return error

    async def _note_failure(
        self,
        group: RequestGroup,
        placement: Placement,
        replica: Replica,
        error: Interrupted,
        had_tokens: bool,
    ) -> None:
        # Noted before the replica is checked, since the client may leave and send it again.
        since, error.replica = time.time(), replica.name
        placement.error = ReplicaLost(error.message)
        if replica.is_leaving and not replica.is_listed:  # Its end was decided before.
            return
        fleet = len({replica, *self._members.in_rotation()})
        self._losses.add(group, replica, fleet, had_tokens=had_tokens)
        placement.failed.add(replica.name)
        if isinstance(error, ImpossibleIds):
            replica.exclude(error.message)
        elif isinstance(error, ErrorReply) and await replica.is_well():
            self._losses.withdraw(group, replica.name, since)
            placement.error = GenerationFailed(error.message)
        error.outcome = type(placement.error)
