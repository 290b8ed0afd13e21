"""Tiny random networks of several kinds, and the transformers engine around one, without HTTP.

torch is imported only by the process that runs a test with them.
"""

import asyncio
import random
from contextlib import asynccontextmanager
from functools import cache, wraps
from typing import NamedTuple

import pytest

from tests.support import models
from tokenway.config.settings import PipelineSettings
from tokenway.core.sampling import Sampling
from tokenway.engines.base import EngineRequest
from tokenway.engines.choose import create_engine
from tokenway.tokens.encoder import to_ids

SIZE = 300
_COMMON = {
    "vocab_size": SIZE,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
KINDS = {
    "llama": {"tie_word_embeddings": True},
    "gemma3_text": {**_WINDOWED, "head_dim": 8},
    "mixtral": {"num_local_experts": 4},
    "bloom": {},
    "gpt_oss": {**_WINDOWED, "head_dim": 8, "num_local_experts": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
    "mamba": {},
}


@cache
def network(kind, seed=0, **changes):
    import torch
    import transformers

    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **_COMMON | KINDS[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@cache
def folder(kind, seed=0, **changes):
    path = models.scratch() / "-".join(map(str, ["tiny", kind, seed, *changes.items()]))
    network(kind, seed=seed, **changes).save_pretrained(path)
    return str(path)


def in_loop(test):
    @wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), 120))

    return run


@asynccontextmanager
async def engine_for(path, *flags, model=None, **settings):
    """Its `passes` lists, for each forward pass, how many tokens each sequence had in it."""
    flags = ["--device", "cpu", *flags]
    settings = PipelineSettings(model=path, engine="transformers", engine_args=flags, **settings)
    engine = create_engine(settings, model or models.model("qwen"))
    await engine.start()
    engine.network, engine.passes = engine._runner._network, []
    forward = engine.network.forward

    def counted(chunks, adapter):
        engine.passes.append([len(chunk.ids) for chunk in chunks])
        return forward(chunks, adapter)

    engine.network.forward = counted
    try:
        yield engine
    finally:
        await engine.close()


def computed(engine):
    """The tokens that have been through the network since the last call."""
    count = sum(map(sum, engine.passes))
    engine.passes.clear()
    return count


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, SIZE), k=length)


def request(ids, salt=None, adapter=None, **sampling):
    sampling = Sampling(**{"max_tokens": 6, "logprobs": 0, **sampling})
    return EngineRequest("a", to_ids(ids), sampling, cache_salt=salt, adapter=adapter)


class Reply(NamedTuple):
    prompt: list
    steps: list

    @property
    def ids(self):
        return [id for step in self.steps for id in step.token_ids]

    @property
    def logprobs(self):
        return [entry.logprob for step in self.steps for entry in step.logprobs]

    @property
    def cached(self):
        return self.steps[0].cached_tokens


async def reply(engine, request):
    return Reply(list(request.prompt), [step async for step in engine.generate(request)])


async def together(engine, requests, **options):
    """They arrive between the same two passes."""
    await engine.pause("keep", clear_cache=False)
    replies = asyncio.gather(*(reply(engine, request) for request in requests), **options)
    await asyncio.sleep(0)
    await engine.resume()
    return await replies


async def held(engine, request):
    """Pauses the engine early in the request. Returns a task for its whole reply."""
    steps = engine.generate(request)
    counted = engine.network.forward

    def pause_after_three(chunks, adapter):
        if len(engine.passes) == 3:
            engine._worker.pause_mode = "keep"
        return counted(chunks, adapter)

    engine.passes.clear()
    engine.network.forward = pause_after_three
    first = [await anext(steps) for _ in range(3)]
    await engine.pause("keep", clear_cache=False)
    engine.network.forward = counted

    async def rest():
        return Reply(list(request.prompt), [*first, *[step async for step in steps]])

    return asyncio.create_task(rest())


def plain_logprobs(network, ids):
    """Of each token but the first, from one forward pass."""
    import torch

    with torch.inference_mode():
        rows = network(torch.tensor([ids]), use_cache=False).logits[0, :-1].log_softmax(-1)
    return rows[range(len(ids) - 1), ids[1:]].tolist()


def expected_logprobs(network, reply):
    return plain_logprobs(network, reply.prompt + reply.ids)[len(reply.prompt) - 1 :]


def check(network, *replies):
    for reply in replies:
        assert reply.logprobs == pytest.approx(expected_logprobs(network, reply), abs=1e-3)
