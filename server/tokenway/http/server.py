"""One serving process."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn
import uvloop

from tokenway.config.server_settings import ServerSettings
from tokenway.config.sources import Config, Sources
from tokenway.core import memory
from tokenway.core.errors import Unavailable
from tokenway.engines.vllm.link import EngineLink
from tokenway.gateway.gateway import Gateway, open_gateway, watch_models
from tokenway.http.app import create_app
from tokenway.http.connection import LimitedConnection, Outbox, SlowReaders
from tokenway.http.listening import url_of
from tokenway.http.reloading import Reloader
from tokenway.http.request import ActiveRequests
from tokenway.http.tls import RenewedContext, TlsConnection

logger = logging.getLogger(__name__)

_LAST_ERRORS_SECONDS = 2
_KEEP_ALIVE_SECONDS = 75
"""Longer than a load balancer's usual minute, so that it is the one to close."""


class Server(uvicorn.Server):
    """uvicorn would close its socket first; while draining, probes must still get an answer."""

    def __init__(self, settings: ServerSettings, gateway: Gateway) -> None:
        self.active = ActiveRequests()
        self._drain_timeout = settings.drain_timeout
        self._drain: asyncio.Task[None] | None = None
        self._was_interrupted = False
        self._tls = RenewedContext(settings) if settings.ssl_certfile else None
        connection = TlsConnection if self._tls else LimitedConnection
        slow_readers = SlowReaders(settings.max_unread_bytes)
        config = uvicorn.Config(
            create_app(settings, gateway, self.active),
            http=partial(connection, settings, slow_readers, Outbox()),  # type: ignore[arg-type]
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=4096,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=2,
        )
        config.load()
        config.ssl = self._tls
        super().__init__(config)

    async def main_loop(self) -> None:
        async with asyncio.TaskGroup() as group:
            renewal = self._tls and group.create_task(self._tls.follow_files())
            await super().main_loop()
            if renewal:
                renewal.cancel()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def interrupt(self) -> None:
        """Only a second Ctrl-C hurries: a worker gets the first from its supervisor as well."""
        self.stop(0 if self._was_interrupted else None)
        self._was_interrupted = True

    async def stop_when_dead(self, gateway: Gateway) -> None:
        """Supervisors restart a process that has exited, not one that answers 503 for ever."""
        await watch_models(gateway)
        logger.error("stopping: %s", gateway.problem())
        self.stop(_LAST_ERRORS_SECONDS)

    def stop(self, seconds: float | None = None) -> None:
        """With `seconds`, it also cuts short a drain that has begun."""
        if self._drain is None or seconds is not None:
            seconds = self._drain_timeout if seconds is None else seconds
            logger.info("draining %d requests for up to %g s", len(self.active.states), seconds)
            self._drain = asyncio.create_task(self._drain_and_exit(seconds))

    async def _drain_and_exit(self, seconds: float) -> None:
        await self.active.drain(seconds)
        self.should_exit = True


def _settle() -> None:
    """Gives back what loading took, and tunes the process for megabyte prompts."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)  # At the default of 700, one long history triggers several passes.
    # While a large prompt is prepared, the event loop waits this long after every socket call.
    sys.setswitchinterval(0.0005)
    memory.give_back()
    memory.keep_pages_for_prompts()


async def _serve(
    sources: Sources,
    config: Config,
    listener: socket.socket,
    store: str,
    links: Mapping[str, EngineLink],
) -> None:
    loop, hangup = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, hangup.set)
    async with open_gateway(config, links, store) as gateway:
        server = Server(config.server, gateway)
        loop.add_signal_handler(signal.SIGTERM, server.stop)
        loop.add_signal_handler(signal.SIGINT, server.interrupt)
        _settle()
        names = ", ".join(model.name for model in gateway.catalogue.models)
        logger.info("serving %s on %s", names, url_of(listener, config.server))
        reloads = asyncio.create_task(Reloader(sources, config, gateway, server.active).run(hangup))
        watch = asyncio.create_task(server.stop_when_dead(gateway))
        await server.serve([listener])
        reloads.cancel()
        await asyncio.wait([reloads])
        if not watch.cancel():
            raise Unavailable(gateway.problem() or "The engine has died.")


def run(
    sources: Sources,
    config: Config,
    listener: socket.socket,
    store: str,
    links: Mapping[str, EngineLink] | None = None,
) -> None:
    """`links` lead to the engines that a supervisor has started, by the name of their model."""
    # A stream takes two descriptors, and the usual soft limit is 1,024.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # As a container's first process, we would otherwise ignore SIGTERM while the model loads.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    uvloop.run(_serve(sources, config, listener, store, links or {}))
