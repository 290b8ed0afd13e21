import asyncio

from tests.support import models
from tests.support.engine import ScriptedEngine
from tests.support.gateway import gateway_around
from tokenway.config.settings import PipelineSettings
from tokenway.gateway.catalogue import Catalogue
from tokenway.gateway.gateway import watch_models


def test_the_watch_names_a_dead_engine_and_ends_only_with_the_last(caplog):
    engines = [ScriptedEngine(PipelineSettings(model=name), models.model("qwen")) for name in "ab"]
    gateway, other = map(gateway_around, engines)
    gateway.catalogue = Catalogue([*gateway.catalogue.models, *other.catalogue.models])

    async def run():
        watch = asyncio.create_task(watch_models(gateway))
        engines[0].failure = "It died."
        await asyncio.sleep(0)
        assert "a needs a restart: It died." in caplog.text
        assert (watch.done(), gateway.problem()) == (False, None)
        engines[1].failure = "It died too."
        await asyncio.wait_for(watch, 60)

    asyncio.run(run())
