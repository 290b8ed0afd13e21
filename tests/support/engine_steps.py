"""A program that changes the weights' version under a request, and writes out the request's steps.

python -m tests.support.engine_steps OUTPUT.json MODEL ENGINE_FLAGS...
"""

import asyncio
import json
import sys
from array import array
from dataclasses import replace
from pathlib import Path

from tokenway.config.settings import PipelineSettings
from tokenway.core.sampling import Sampling
from tokenway.engines.base import EngineRequest
from tokenway.engines.choose import create_engine
from tokenway.formats.model_format import ModelFormat

HEALTH_TIMEOUT = 1


class Steps(list):
    async def read(self, engine, request):
        request = replace(request, find_shortcut=lambda: self.take if self else None)
        spans = ()
        async for step in engine.generate(request):
            self.append({"ids": list(step.token_ids), "finish": step.finish})
            spans, count = step.weight_versions or spans, sum(len(each["ids"]) for each in self)
            so_far = [span._replace(end=min(span.end, count)) for span in spans]
            self[-1] |= {"mode": step.logprobs_mode, "versions": so_far}

    def take(self, token_id):
        self.append({"ids": [token_id], "finish": None, "mode": None, "versions": None})
        return True


async def run(engine):
    plain, scored, llm = Steps(), Steps(), engine._llm
    request = EngineRequest("a", array("i", [5, 6]), Sampling(seed=1))
    running = asyncio.create_task(plain.read(engine, request))
    while len(plain) < 3:
        await asyncio.sleep(0.01)
    await llm.pause_generation(mode="keep", clear_cache=False)
    await asyncio.sleep(2 * HEALTH_TIMEOUT)
    before = sum(len(step["ids"]) for step in plain)
    await llm.update_weight_version("second")
    await llm.resume_generation()
    await running
    await scored.read(engine, EngineRequest("b", request.prompt, Sampling(seed=2, logprobs=0)))
    return {"plain": plain, "scored": scored, "before": before, "alive": engine.alive}


async def main(output, model, *flags):
    health = {"health_timeout": HEALTH_TIMEOUT, "health_interval": 0.1}
    settings = PipelineSettings(model=model, engine="vllm", engine_args=list(flags), **health)
    engine = create_engine(settings, ModelFormat(settings))
    try:
        await engine.start()
        Path(output).write_text(json.dumps(await run(engine)))
    finally:
        await engine.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
