"""The replicas behind `--upstream`: finding them, watching them, and sharing out requests."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from weakref import WeakKeyDictionary

import aiohttp
from yarl import URL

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
from tokenway.engines.base import Engine, EngineRequest, RequestGroup, Step
from tokenway.engines.upstream.connection import NotReached
from tokenway.engines.upstream.identity import ModelChoice
from tokenway.engines.upstream.losses import MOST_LOSSES, Losses
from tokenway.engines.upstream.placement import Placement
from tokenway.engines.upstream.replica import Replica
from tokenway.engines.upstream.routing import pick
from tokenway.engines.upstream.wire import ErrorReply, ImpossibleIds, Paused
from tokenway.engines.vllm_params import SharedGrammars, check_for_vllm
from tokenway.engines.xgrammar.structural_tag import structural_tag

logger = logging.getLogger(__name__)

_FIRST_CHECK_SECONDS = 3
_CONNECT_SECONDS = 5
_KEEP_ALIVE_SECONDS = 2
"""vLLM closes idle connections after five."""
_SOONEST_RECHECK = 0.25


async def resolve(url: URL) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(
        url.host, url.port, type=socket.SOCK_STREAM
    )
    # A host with both kinds of address is still one replica.
    ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
    return sorted({str(entry[4][0]) for entry in ipv4 or found})


class Pool(Engine):
    takes_images = True

    async def start(self) -> None:
        key = self.settings.upstream_api_key
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            headers={"Authorization": f"Bearer {key.get_secret_value()}"} if key else {},
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )
        self._losses = Losses(self.settings.quarantine)
        self._placements: WeakKeyDictionary[RequestGroup, Placement] = WeakKeyDictionary()
        self._tags = SharedGrammars(lambda grammar: structural_tag(grammar, self.model.vocabulary))
        self._model_choice = ModelChoice(self.settings)
        self._watchers: dict[Replica, asyncio.Task[None]] = {}
        urls = {URL(str(url).rstrip("/").removesuffix("/v1")) for url in self.settings.upstream}
        self._members: dict[URL, dict[str, Replica]] = {url: {} for url in urls}
        self._ready = asyncio.Event()
        self._finders = [asyncio.create_task(self._find(url)) for url in urls]
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ready.wait(), _FIRST_CHECK_SECONDS)

    async def close(self) -> None:
        tasks = [*self._finders, *self._watchers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._http.close()
        self._losses.close()

    @property
    def alive(self) -> bool:
        return True

    def problem(self) -> str | None:
        # Copied first, since this is also asked from the thread that prepares large requests.
        problems = {replica.problem for replica in list(self._watchers) if replica.is_listed}
        if None in problems:
            return None
        causes = " ".join(sorted(filter(None, problems))) or "No upstream name resolves."
        return f"No replica is available. {causes}"

    def _in_rotation(self) -> list[Replica]:
        return [r for r in self._watchers if r.is_listed and r.problem is None]

    async def _find(self, url: URL) -> None:
        members = self._members[url]
        while True:
            try:
                addresses = await resolve(url)
            except OSError as error:  # A DNS outage is no reason to drop working replicas.
                logger.warning("%s does not resolve: %s", url.host, error)
                addresses = [address for address, known in members.items() if known.is_listed]
            for address, replica in list(members.items()):
                # One that has left the name gets no new requests, but is watched while it has any.
                replica.is_listed = address in addresses
                if not replica.is_listed and not replica.in_flight:
                    self._watchers.pop(members.pop(address)).cancel()
            for address in addresses:
                if address not in members:
                    replica = Replica(self._http, self.settings, self.model, url, address)
                    members[address] = replica
                    self._watchers[replica] = asyncio.create_task(self._watch(replica))
            await asyncio.sleep(self.settings.health_interval)

    async def _watch(self, replica: Replica) -> None:
        try:
            while True:
                await replica.check()
                self._take_stock()
                await asyncio.sleep(_SOONEST_RECHECK)
                if replica.problem or not replica.is_paused:  # Requests wait for it to resume.
                    with suppress(TimeoutError):
                        interval = self.settings.health_interval
                        await asyncio.wait_for(replica.suspected.wait(), interval)
        finally:
            replica.close()

    def _take_stock(self) -> None:
        well = {r: r.served for r in self._watchers if r.served and not r.fault}
        self._model_choice.update([served for r, served in well.items() if r.is_listed])
        for replica in self._watchers:
            replica.objection = (
                self._model_choice.objection(well[replica]) if replica in well else None
            )
            replica.report()
        lengths = [replica.context_length for replica in self._in_rotation()]
        self.context_length = min(filter(None, lengths), default=self.context_length)
        if all(replica.was_checked for replica in self._watchers):
            self._ready.set()

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        """Tries replicas until one yields. After that, going on is the caller's decision."""
        check_for_vllm(request, self.model, self.context_length)
        tag = None if request.grammar is None else await self._tags.get(request.grammar)
        placement = self._placements.setdefault(request.group, Placement())
        declined: dict[Replica, TokenwayError] = {}
        is_failover = bool(request.avoid)
        while True:
            replica = await self._choose(request, placement, declined)
            if is_failover:
                metrics.FAILOVERS.labels(self.settings.name).inc()
            is_failover, has_yielded = True, False
            replica.in_flight += 1
            placement.running[replica.name] += 1
            try:
                async with aclosing(replica.connection.generate(request, tag)) as steps:
                    async for step in steps:
                        has_yielded = True
                        yield step
                return
            except Overloaded as error:
                if has_yielded:
                    raise Aborted(error.message) from error
                declined[replica] = error
            except Interrupted as error:
                replica.suspected.set()
                if isinstance(error, NotReached):
                    declined[replica] = Unavailable(error.message)
                elif isinstance(error, Paused):
                    replica.is_paused = True
                elif isinstance(error, Aborted):
                    raise
                else:
                    await self._note_failure(request.group, placement, replica, error)
                if has_yielded:
                    raise
            finally:
                replica.in_flight -= 1
                placement.running[replica.name] -= 1

    async def _choose(
        self, request: EngineRequest, placement: Placement, declined: dict[Replica, TokenwayError]
    ) -> Replica:
        """Waits while the only replicas left are paused."""
        while True:
            losses = self._losses.count(request.group)
            if losses >= MOST_LOSSES:
                raise self._barred(placement)
            left = [r for r in placement.allowed(self._in_rotation(), losses) if r not in declined]
            if awake := [replica for replica in left if not replica.is_paused]:
                return pick(placement.preferred(awake), request.affinity)
            full = next(
                (error for error in declined.values() if isinstance(error, Overloaded)), None
            )
            if full or not left:
                cause = full or placement.error or next(iter(declined.values()), None)
                raise cause or Unavailable(self.problem() or "No replica can take the request.")
            await asyncio.sleep(_SOONEST_RECHECK)

    def _barred(self, placement: Placement) -> TokenwayError:
        message = (
            f"{MOST_LOSSES} replicas were lost while they ran this request, so it is refused for "
            f"up to {self._losses.seconds:g} s (--quarantine). A changed request is taken."
        )
        error = ReplicaLost(message) if placement.error else Quarantined(message)
        error.should_retry = False
        return error

    async def _note_failure(
        self, group: RequestGroup, placement: Placement, replica: Replica, error: Interrupted
    ) -> None:
        # Noted before the replica is checked, since the client may leave and send it again.
        since, error.replica = time.time(), replica.name
        self._losses.add(group, replica.name)
        placement.failed.add(replica.name)
        placement.error = ReplicaLost(error.message)
        if isinstance(error, ImpossibleIds):
            replica.exclude(error.message)
        elif isinstance(error, ErrorReply) and await replica.is_well():
            self._losses.withdraw(group, replica.name, since)
            placement.error = GenerationFailed(error.message)
        error.outcome = type(placement.error)
