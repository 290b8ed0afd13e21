"""The replicas behind `--upstream`: finding them, watching them, and sharing out requests."""

import asyncio
import logging
import socket
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import aiohttp
from yarl import URL

from tokenway import metrics
from tokenway.engines.base import Engine, EngineRequest, Step
from tokenway.engines.remote import Replica
from tokenway.engines.routing import pick
from tokenway.errors import Interrupted, Overloaded, TokenwayError, Unavailable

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
                    metrics.forget_replica(replica.name)
            for address in addresses:
                if address not in members:
                    replica = members[address] = Replica(self._http, self.model, url, address)
                    self._watchers[replica] = asyncio.create_task(self._watch(replica))
            await asyncio.sleep(self.settings.health_interval)

    async def _watch(self, replica: Replica) -> None:
        while True:
            await replica.check(self.settings.health_timeout)
            lengths = [each.context_length for each in self._in_rotation()]
            self.context_length = min(filter(None, lengths), default=self.context_length)
            if all(each.was_checked for each in self._watchers):
                self._ready.set()
            await asyncio.sleep(_SOONEST_RECHECK)
            with suppress(TimeoutError):
                await asyncio.wait_for(replica.suspected.wait(), self.settings.health_interval)

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        """Tries each replica until one yields. After that, going on is the caller's decision."""
        tried = list(request.avoid)
        last_error: TokenwayError | None = None
        while replicas := [r for r in self._in_rotation() if r.name not in tried]:
            trusted = [replica for replica in replicas if not replica.is_suspect]
            chosen = pick(trusted or replicas, request.affinity)
            if tried:
                metrics.FAILOVERS.inc()
            tried.append(chosen.name)
            has_yielded = False
            try:
                async with aclosing(chosen.generate(request)) as steps:
                    async for step in steps:
                        has_yielded = True
                        yield step
                return
            except (Interrupted, Overloaded) as error:
                if has_yielded:
                    lost = Interrupted(error.message)
                    lost.replica = chosen.name
                    raise lost from error
                last_error = error
        if isinstance(last_error, Overloaded):
            raise last_error
        cause = last_error.message if last_error else self.problem()
        raise Unavailable(cause or "A replica failed, and there is no other.")
