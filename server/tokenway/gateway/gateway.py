"""What a server or a batch has in force: its models, its keys and its ledger."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

from tokenway.config.server_settings import ServerSettings
from tokenway.config.sources import Config
from tokenway.core import metrics
from tokenway.core.errors import StoreFailed
from tokenway.engines.base import Engine
from tokenway.engines.vllm.link import EngineLink
from tokenway.gateway.callers import Caller, Callers, matches
from tokenway.gateway.catalogue import Catalogue
from tokenway.gateway.loading import Loader
from tokenway.gateway.prepare import Host, Prepared, with_attachments
from tokenway.gateway.recording import is_recorded, with_session
from tokenway.gateway.stored_responses import StoredResponses
from tokenway.gateway.stored_turns import StoredTurns
from tokenway.pipeline.images import fetch_image
from tokenway.protocols.responses.request import ResponsesBody
from tokenway.sessions.stored import StoredSessions, sessions_collection
from tokenway.store.choose import MEMORY, create_store
from tokenway.store.ledger import Ledger

logger = logging.getLogger(__name__)


class Gateway(Host):
    def __init__(
        self,
        catalogue: Catalogue,
        callers: Callers,
        ledger: Ledger,
        settings: ServerSettings,
        loader: Loader | None = None,
    ) -> None:
        super().__init__(catalogue)
        self.callers = callers
        self.ledger = ledger
        self.loader = loader or Loader()
        self.responses = StoredResponses(ledger, settings)
        self.sessions = StoredSessions(ledger, settings)
        self._turns = StoredTurns(ledger)

    async def recall(self, body: ResponsesBody, caller: Caller) -> None:
        body.recall(await self.responses.recall(caller, body))

    async def load_attachments(self, request: Prepared) -> Prepared:
        fetch = partial(fetch_image, request.served.pipeline.settings)
        return await with_attachments(request, fetch)

    async def add_history(self, request: Prepared, *, generates: bool) -> Prepared:
        if is_recorded(request, self.sessions.settings):
            try:
                return await with_session(request, self.sessions, generates=generates)
            except StoreFailed:
                if generates or request.caller.session is not None:
                    raise
        return replace(request, sent=None, recorder=await self._turns.recorder(request))

    def problem(self) -> str | None:
        """Why no model can be served just now, if none can."""
        problems = [model.pipeline.engine.problem() for model in self.catalogue.models]
        return " ".join(sorted({*filter(None, problems)})) if all(problems) else None

    @property
    def alive(self) -> bool:
        return any(model.pipeline.engine.alive for model in self.catalogue.models)

    async def reload(self, config: Config) -> list[Engine]:
        """Changes all or nothing. Returns the engines that new requests no longer use."""
        catalogue = await self.loader.load(config.models)
        await self.ledger.take_keys(config.keys)
        self.catalogue, self.callers = catalogue, _callers(config, catalogue)
        return self.loader.take_unused(self.catalogue)


def _callers(config: Config, catalogue: Catalogue) -> Callers:
    names = [name for model in catalogue.visible(Caller()) for name in model.names]
    for key in config.keys:
        for wanted in key.models or ():
            # Not an error, since a replica may yet list an adapter of that name.
            if not any(matches(name, wanted) for name in names):
                logger.warning("the key %s may use %r, which is not served", key.name, wanted)
    for name in [key.name for key in config.keys] or [Caller().name]:
        metrics.start_key_series(name)
    return Callers(config.keys, share_prefix_cache=config.server.share_prefix_cache)


def create_ledger(config: Config, store: str) -> Ledger:
    settings = config.server
    ledger = Ledger(create_store(store, settings.workers))
    ledger.holders.expect(config.keys)
    if settings.record != "off" and settings.record_ttl is None:
        ledger.keep_for_ever(sessions_collection(ledger, settings))
    return ledger


@asynccontextmanager
async def open_gateway(
    config: Config, links: Mapping[str, EngineLink] | None = None, store: str = MEMORY
) -> AsyncIterator[Gateway]:
    ledger = create_ledger(config, store)
    loader = Loader(links, is_controlled=config.server.engine_control)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(loader.close)
        stack.push_async_callback(ledger.close)
        await ledger.open()  # First, since models can take minutes.
        catalogue = await loader.load(config.models)
        gateway = Gateway(catalogue, _callers(config, catalogue), ledger, config.server, loader)
        stack.push_async_callback(gateway.sessions.finish_writes)
        yield gateway


async def watch_models(gateway: Gateway) -> None:
    """Returns when every engine is dead."""
    known: dict[str, bool] = {}
    while gateway.alive:
        for model in gateway.catalogue.models:
            name, engine = model.name, model.pipeline.engine
            if (is_available := engine.problem() is None) != known.get(name):
                known[name] = is_available
                metrics.MODEL_AVAILABLE.labels(name).set(is_available)
                if not engine.alive:
                    logger.error("%s needs a restart: %s", name, engine.problem())
        await asyncio.sleep(0.25)
