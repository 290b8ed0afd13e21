"""An engine that plays scripts, for tests that are about everything around the engine."""

import asyncio
from itertools import count, repeat

import numpy as np

from tokenway.core.sampling import Logprob
from tokenway.engines.base import Engine, Step


class ScriptedEngine(Engine):
    takes_images = True

    def __init__(self, settings, model):
        super().__init__(settings, model)
        self.play()

    def play(self, *scripts, delay=0.0, chunks=None):
        """Each request takes the next script, and the last one is kept for all later requests.

        A script is a text, or a list of texts, ids, pauses in seconds and exceptions. EOS follows.
        `chunks` gives the number of tokens in each step.
        """
        self.scripts = list(scripts) or ["Hello."]
        self.delay = delay
        self.chunks = chunks
        self.requests = []
        self.running = 0
        self.aborted = 0
        self.failure = None

    @property
    def prompts(self):
        return [self.model_format.vocabulary.decode(request.prompt) for request in self.requests]

    def problem(self):
        return self.failure

    def _items(self, script):
        for item in [script] if isinstance(script, str) else script:
            if isinstance(item, str):
                yield from self.model_format.encoder.encode(item, at_start=False)
            else:
                yield item
        yield from repeat(self.model_format.files.special_id("eos_token"))

    async def generate(self, request):
        self.requests.append(request)
        script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
        sampling, sizes = request.sampling, iter(self.chunks or ())
        ids, size, finish, total = [], next(sizes, 1), None, count(1)
        shortcut = None
        self.running += 1
        try:
            for item in self._items(script):
                if isinstance(item, Exception):
                    raise item
                if isinstance(item, float):
                    await asyncio.sleep(item)
                    continue
                ids.append(item)
                made = next(total)
                if item in sampling.stop_token_ids and made > sampling.min_tokens:
                    finish = "stop"
                elif made == sampling.max_tokens:
                    finish = "length"
                if finish or len(ids) >= size:
                    await asyncio.sleep(self.delay)
                    step = Step(ids, _scores(ids, sampling.logprobs), finish)
                    if made == len(ids):
                        step.prompt_logprobs = _scores(request.prompt[1:], sampling.prompt_logprobs)
                    is_lone = len(ids) == 1 and step == Step(ids)
                    if not (is_lone and shortcut and shortcut(item)):
                        yield step
                        shortcut = request.find_shortcut()
                    if finish:
                        return
                    ids, size = [], next(sizes, 1)
        finally:
            self.running -= 1
            self.aborted += not finish

    async def pool(self, request):
        """Made up, but different for every input."""
        self.requests.append(request)
        vectors = [np.random.default_rng([*input.ids]).random(8, "f") for input in request.inputs]
        return [vector / np.linalg.norm(vector) for vector in vectors]


def _scores(ids, top):
    """Made up, but different for every token."""
    if top is None:
        return None
    return [
        Logprob(id, -id / 1000, tuple((id + rank, -id / 1000 - rank) for rank in range(top)))
        for id in ids
    ]
