"""The scripted-vllm plugin's real-weights worker, for asking the same cases several times on a CPU.

Requests run in one batch, on the network of tokenway's transformers engine. One that repeats a
recent prompt takes the earlier logits for as long as it samples the same tokens. So a further
server costs little, and the rounding of another batch does not make its reply differ.
"""

import os
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache

from scripted_vllm import WEIGHTS_ENV
from scripted_vllm.weights_worker import WeightsWorker
from tokenway.config.settings import PipelineSettings
from tokenway.engines.transformers.network import Chunk, Network
from tokenway.engines.transformers.options import read_options
from tokenway.engines.transformers.states import State


class Trail(NamedTuple):
    """What one request has computed."""

    state: State
    logits: dict[tuple[int, ...], torch.Tensor]
    """By the output that they follow."""


class SharingWorker(WeightsWorker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self._requests = {}
        self._trails: LRUCache[tuple, Trail] = LRUCache(32)
        options = read_options(["--device", "cpu", "--dtype", os.environ[WEIGHTS_ENV]])
        self._network = Network(PipelineSettings(model=self.model_config.model), options)

    def _forward(self, request: Any) -> torch.Tensor:
        """A placeholder, until all of the step's requests are known."""
        return torch.empty(0)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        chunks = {}
        for name in [name for name, logits in self._logits.items() if logits is not None]:
            request = self._requests[name]
            earlier = None if request.cache else self._trails.get(_question(request))
            if earlier and tuple(request.output) in earlier.logits:
                self._logits[name] = earlier.logits[tuple(request.output)].float()
            else:
                chunks[name] = self._next_chunk(request, earlier)
        for name, logits in zip(chunks, self._passes([*chunks.values()]), strict=True):
            request = self._requests[name]
            request.cache.logits[tuple(request.output)] = logits.clone()
            self._trails.setdefault(_question(request), request.cache)
            self._logits[name] = logits.float()
        return super().sample_tokens(grammar_output)

    def _next_chunk(self, request: Any, earlier: Trail | None) -> Chunk:
        ids = request.prompt + request.output
        if earlier and tuple(request.output[:-1]) in earlier.logits and earlier.state.can_rewind:
            request.cache = Trail(earlier.state.fork(len(ids) - 1), {})
        request.cache = request.cache or Trail(self._network.new_state(has_images=False), {})
        new = ids[request.cache.state.length :]
        rows = 1 if request.params.prompt_logprobs is None else len(new)
        return Chunk(request.cache.state, new, rows)

    def _passes(self, chunks: list[Chunk]) -> list[torch.Tensor]:
        batches = [chunks] if chunks and self._network.batches else [[each] for each in chunks]
        return [logits for batch in batches for logits in self._network.forward(batch)]


def _question(request: Any) -> tuple:
    return tuple(request.prompt), request.params.prompt_logprobs is None
