"""Generation with transformers, for machines without vLLM or a GPU.

One thread gives the running requests a forward pass each, in turn. transformers' continuous
batching is faster with many requests, but lacks `seed` and `min_p`.
"""

import argparse
import asyncio
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tokenway.core.errors import GenerationFailed, InvalidRequest, SetupError, TokenwayError
from tokenway.core.sampling import Logprob
from tokenway.engines.base import Engine, EngineRequest, Step
from tokenway.engines.transformers.lark import Matchers
from tokenway.engines.transformers.sampler import Sampler, score

logger = logging.getLogger(__name__)

_PREFILL_CHUNK = 256
"""Tokens; between two chunks others get their turn and a cancellation is noticed."""


@dataclass(eq=False)
class _Job:
    priority: int
    steps: Iterator[Step | None]
    deliver: Callable[[Step | TokenwayError], Any]
    over: bool = False


class TransformersEngine(Engine):
    _thread: threading.Thread | None = None

    async def start(self) -> None:
        parser = argparse.ArgumentParser(prog="tokenway serve MODEL --")
        parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
        parser.add_argument("--dtype", choices=["auto", "float32", "float16", "bfloat16"])
        parser.add_argument("--max-num-seqs", type=int, default=16)
        options, unknown = parser.parse_known_args(self.settings.engine_args)
        if unknown:
            raise SetupError(f"The transformers engine does not take {' '.join(unknown)}.")
        try:
            self._network = AutoModelForCausalLM.from_pretrained(
                self.settings.model,
                revision=self.settings.revision,
                trust_remote_code=self.settings.trust_remote_code,
                # Most CPUs only emulate half precision: it is slower there, and coarser.
                dtype=options.dtype or ("float32" if options.device == "cpu" else "auto"),
            ).to(options.device)
        except (OSError, ValueError) as error:
            raise SetupError(
                f"Cannot load the weights of {self.settings.model!r}: {error}"
            ) from None
        self._size: int = self._network.get_output_embeddings().weight.shape[0]
        self._most_running = max(1, options.max_num_seqs)
        self._arrivals: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="transformers", daemon=True)
        self._thread.start()

    async def close(self) -> None:
        if self._thread:
            self._arrivals.put(None)
            await asyncio.to_thread(self._thread.join)

    def problem(self) -> str | None:
        is_running = self._thread and self._thread.is_alive()
        return None if is_running else "The transformers engine has stopped."

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        results: asyncio.Queue[Step | TokenwayError] = asyncio.Queue()
        call_in_loop = asyncio.get_running_loop().call_soon_threadsafe
        job = _Job(
            request.priority,
            self._steps(request),
            lambda result: call_in_loop(results.put_nowait, result),
        )
        self._arrivals.put(job)
        try:
            while True:
                if isinstance(result := await results.get(), TokenwayError):
                    raise result
                yield result
                if result.finish:
                    return
        finally:
            job.over = True

    def _work(self) -> None:
        running: list[_Job] = []
        waiting: list[_Job] = []
        while True:
            while not (running or waiting) or not self._arrivals.empty():
                if (arrival := self._arrivals.get()) is None:
                    return
                waiting.append(arrival)
            waiting.sort(key=lambda job: job.priority)
            while waiting and len(running) < self._most_running:
                running.append(waiting.pop(0))
            for job in running:
                if not job.over:
                    self._advance(job)
            running = [job for job in running if not job.over]

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _advance(self, job: _Job) -> None:
        result: Step | TokenwayError | None
        try:
            result = next(job.steps)
        except TokenwayError as error:
            result = error
        except Exception:  # Out of memory, say: that ends one request, not the thread.
            logger.exception("generation failed")
            result = GenerationFailed("The engine failed on this request.")
        if result is not None:
            job.over |= isinstance(result, TokenwayError) or result.finish is not None
            job.deliver(result)

    @cached_property
    def _matchers(self) -> Matchers:
        return Matchers(self.model, self._size)

    def _forward(self, ids: Any, cache: Any, rows: int) -> tuple[Any, Any]:
        inputs = torch.tensor([list(ids)], device=self._network.device)
        result = self._network(inputs, cache=cache, use_cache=True, logits_to_keep=rows)
        return result.logits[0], result.cache

    def _steps(self, request: EngineRequest) -> Iterator[Step | None]:
        """Yields after every forward pass."""
        sampling, prompt = request.sampling, request.prompt
        if max([*prompt, *sampling.stop_token_ids, *(sampling.logit_bias or ())]) >= self._size:
            raise InvalidRequest(f"This model's token ids end at {self._size - 1}.", "prompt")
        matcher = None if request.grammar is None else self._matchers.create(request.grammar)
        sampler = Sampler(sampling, prompt, self._size, matcher)

        cache, count = None, sampling.prompt_logprobs
        prompt_logprobs: list[Logprob] = []
        for start in range(0, len(prompt), _PREFILL_CHUNK):
            chunk = prompt[start : start + _PREFILL_CHUNK]
            logits, cache = self._forward(chunk, cache, 1 if count is None else len(chunk))
            if count is not None:
                following = prompt[start + 1 : start + 1 + _PREFILL_CHUNK]
                prompt_logprobs += score(logits[: len(following)], following, count)
            yield None

        step = Step((), prompt_logprobs=None if count is None else prompt_logprobs)
        while True:
            step.token_ids = [sampler.pick(logits[-1])]
            if sampling.logprobs is not None:
                step.logprobs = score(logits[-1:], step.token_ids, sampling.logprobs)
            if step.token_ids[0] in sampling.stop_token_ids:
                step.finish = "stop"
            elif sampler.generated == sampling.max_tokens:
                step.finish = "length"
            yield step
            logits, cache = self._forward(step.token_ids, cache, 1)
            step = Step(())
