"""The replicas behind `--upstream`: finding them and watching them."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from yarl import URL

from tokenway.config.settings import PipelineSettings
from tokenway.engines.base import ReplicaState
from tokenway.engines.replicas.identity import ModelChoice
from tokenway.engines.replicas.replica import Replica
from tokenway.engines.replicas.versions import Versions
from tokenway.formats.model_format import ModelFormat

logger = logging.getLogger(__name__)

_FIRST_CHECK_SECONDS = 3
SOONEST_RECHECK = 0.25
_UNLISTED = "Its address has left the upstream name, so it only finishes its requests."


async def resolve(url: URL) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(
        url.host, url.port, type=socket.SOCK_STREAM
    )
    # A host with both kinds of address is still one replica.
    ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
    return sorted({str(entry[4][0]) for entry in ipv4 or found})


class Members:
    """Making one starts the work, so that needs the event loop."""

    def __init__(
        self,
        settings: PipelineSettings,
        model_format: ModelFormat,
        on_context_length: Callable[[int], None],
        *,
        is_controlled: bool = False,
    ) -> None:
        self._is_controlled = is_controlled
        self.versions = Versions()
        self._versions_before: dict[Replica, str | None] = {}
        self._settings = settings
        self._model_format = model_format
        self._on_context_length = on_context_length
        self.adapters: dict[str, str] = {}
        """Those of replicas that are down too, so that a request for one is told to retry."""
        self._model_choice = ModelChoice(settings)
        self._watchers: dict[Replica, asyncio.Task[None]] = {}
        self._ready = asyncio.Event()
        urls = {URL(str(url).rstrip("/").removesuffix("/v1")) for url in settings.upstream}
        self._finders = [asyncio.create_task(self._find(url)) for url in urls]

    async def first_check(self, seconds: float = _FIRST_CHECK_SECONDS) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ready.wait(), seconds)

    async def close(self) -> None:
        tasks = [*self._finders, *self._watchers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def problem(self) -> str | None:
        # Copied first, since this is also asked from the thread that prepares large requests.
        problems = {replica.problem for replica in list(self._watchers) if replica.is_listed}
        if None in problems:
            return None
        causes = " ".join(sorted(filter(None, problems))) or "No upstream name resolves."
        return f"No replica is available. {causes}"

    def states(self) -> list[ReplicaState]:
        return [
            ReplicaState(
                r.name, r.problem if r.is_listed else _UNLISTED, r.is_paused, r.weight_version
            )
            for r in list(self._watchers)
        ]

    def in_rotation(self) -> list[Replica]:
        return [r for r in list(self._watchers) if r.is_listed and r.problem is None]

    def belonging(self) -> list[Replica]:
        """Those that serve this model, or may when they are up."""
        return [r for r in self._watchers if r.is_listed and not r.objection]

    async def look_again(self, replicas: Sequence[Replica]) -> None:
        await asyncio.gather(*(replica.look_again() for replica in replicas))
        self._take_stock()

    async def _find(self, url: URL) -> None:
        members: dict[str, Replica] = {}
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
                    replica = Replica(
                        self._settings,
                        self._model_format,
                        url,
                        address,
                        is_controlled=self._is_controlled,
                    )
                    members[address] = replica
                    self._watchers[replica] = asyncio.create_task(self._watch(replica))
            await asyncio.sleep(self._settings.health_interval)

    async def _watch(self, replica: Replica) -> None:
        try:
            while True:
                await replica.check()
                self._take_stock()
                await asyncio.sleep(SOONEST_RECHECK)
                if replica.fault or not replica.is_paused:  # Requests wait for it to resume.
                    with suppress(TimeoutError):
                        interval = self._settings.health_interval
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
        self._compare_versions()
        for replica in self._watchers:
            replica.report()
        if lengths := [r.context_length for r in self.in_rotation() if r.context_length]:
            self._on_context_length(min(lengths))
        self.adapters = {name: path for r in self.belonging() for name, path in r.adapters.items()}
        if all(replica.was_checked for replica in self._watchers):
            self._ready.set()

    def _compare_versions(self) -> None:
        versions, replicas, before = self.versions, self.belonging(), self._versions_before
        self._versions_before = {replica: replica.weight_version for replica in replicas}
        is_served = any(r.weight_version == versions.current and not r.fault for r in replicas)
        for replica, version in self._versions_before.items():
            old = before.get(replica)
            if old != version and versions.note_change(old, version, is_served=is_served):
                for other in replicas:  # They have probably had it too.
                    other.suspected.set()
        versions.guess(self._versions_before.values())
        for replica in replicas:
            replica.lag = versions.lag(replica.weight_version)
