"""What a server or a batch has in force: its models, its keys and its ledger."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from tokenway.config.sources import Config
from tokenway.core.conversation import Json
from tokenway.engines.base import Engine
from tokenway.gateway.callers import Caller, Callers, matches
from tokenway.gateway.catalogue import Catalogue
from tokenway.gateway.ledger import Ledger
from tokenway.gateway.loading import Loader
from tokenway.gateway.prepare import Prepared, convert, prepare
from tokenway.gateway.store.choose import create_store
from tokenway.gateway.stored_responses import Compute, StoredResponses
from tokenway.protocols.endpoints import Protocol

logger = logging.getLogger(__name__)


@dataclass
class Gateway:
    catalogue: Catalogue
    callers: Callers
    ledger: Ledger
    responses: StoredResponses
    loader: Loader = field(default_factory=Loader)

    def prepare(self, protocol: Protocol, body: Any, caller: Caller, notes: Json) -> Prepared:
        return prepare(self.catalogue, protocol, body, caller, notes)

    async def recall(self, request: Prepared, compute: Compute) -> None:
        """Completes a request that `needs_recall`."""
        request.body.recall(await self.responses.recall(request.caller, request.body, compute))
        await compute(0, lambda: convert(request))

    def problem(self) -> str | None:
        """Why no model can be served just now, if none can."""
        problems = [model.pipeline.engine.problem() for model in self.catalogue.models]
        return " ".join(sorted({*filter(None, problems)})) if all(problems) else None

    @property
    def alive(self) -> bool:
        return any(model.pipeline.engine.alive for model in self.catalogue.models)

    async def reload(self, config: Config) -> list[Engine]:
        """Changes all or nothing. Returns the engines that new requests no longer use."""
        self.catalogue = await self.loader.load(config.models)
        self.callers = _callers(config, self.catalogue)
        return self.loader.take_unused(self.catalogue)


def _callers(config: Config, catalogue: Catalogue) -> Callers:
    names = [name for model in catalogue.visible(Caller()) for name in model.names]
    for key in config.keys:
        for wanted in key.models or ():
            # Not an error, since a replica may yet list an adapter of that name.
            if not any(matches(name, wanted) for name in names):
                logger.warning("the key %s may use %r, which is not served", key.name, wanted)
    return Callers(config.keys, share_prefix_cache=config.server.share_prefix_cache)


@asynccontextmanager
async def open_gateway(config: Config) -> AsyncIterator[Gateway]:
    url = config.server.store.get_secret_value() if config.server.store else None
    ledger, loader = Ledger(create_store(url, config.server.workers)), Loader()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(loader.close)
        stack.push_async_callback(ledger.close)
        await ledger.open()  # First, since models can take minutes.
        catalogue = await loader.load(config.models)
        responses = StoredResponses(ledger, config.server)
        yield Gateway(catalogue, _callers(config, catalogue), ledger, responses, loader)
