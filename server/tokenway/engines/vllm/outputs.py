"""Takes tokens straight from vLLM's engine core.

`AsyncLLM` builds several objects for every token. This replaces its output loop. vLLM's output
processor still gets a request's first and last output, so its bookkeeping stays right, and its
statistics get all of them. These are internals of the tested release.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import zmq
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.stats import IterationStats

from tokenway.core.errors import TokenwayError
from tokenway.core.sampling import Logprob
from tokenway.engines.base import EngineRequest, Step, WeightSpan
from tokenway.engines.inbox import Inbox
from tokenway.engines.vllm.health import Prefills
from tokenway.engines.vllm.statistics import Statistics
from tokenway.engines.vllm_params import check_finish, to_logprob

logger = logging.getLogger(__name__)

_EVENTS, _READABLE, _AT_ONCE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)


class Running:
    """A request in the engine."""

    def __init__(
        self,
        request: EngineRequest,
        prompt_tokens: int,
        inbox: Inbox,
        translate: Callable[[Exception], TokenwayError],
        on_image_miss: Callable[[], TokenwayError],
        logprobs_mode: str,
    ) -> None:
        self.key = id(request)
        self.inbox = inbox
        self.tokens = 0
        self.version: str | None = None
        """Of the weights that sampled the latest token."""
        self._versions: list[WeightSpan] = []
        self._logprobs_mode = logprobs_mode
        self.is_decoding = False
        """Whether its first output has come."""
        self.is_plain = request.sampling.logprobs is None
        self._sampling = request.sampling
        self._prompt_tokens = prompt_tokens if request.images else None
        self._translate = translate
        self._on_image_miss = on_image_miss
        self.stats: Any
        """The output processor's."""
        self.adapter: str | None
        self.is_done = False
        """Whether the engine has finished with the request."""

    def receive(self, batch: Any, place: int) -> None:
        output = batch.outputs[place]
        step = Step(output.new_token_ids)
        if step.token_ids and batch.weight_version != self.version:
            step.weight_versions = self._switch_to(batch.weight_version)
        if output.new_sampling_mask is not None:
            step.sampling_masks, self.is_plain = output.new_sampling_mask.to_nested_list(), False
        if output.routed_experts is not None:
            step.routed_experts, self.is_plain = [output.routed_experts], False
        if (count := self._sampling.logprobs) is not None and batch.packed_logprobs is not None:
            step.logprobs = _Logprobs.of(batch.packed_logprobs.slice_request(place), count)
            step.logprobs_mode = self._logprobs_mode
        if (scores := output.new_prompt_logprobs_tensors) is not None:
            count, ranks = self._sampling.prompt_logprobs or 0, scores.selected_token_ranks
            step.prompt_logprobs = _Logprobs.of(scores, count, np.asarray(ranks))
        if not self.is_decoding:
            step.prompt_tokens = self._prompt_tokens
        if output.prefill_stats is not None:
            step.cached_tokens = output.prefill_stats.num_cached_tokens
        if output.finish_reason is not None:
            self.is_done = True
            try:
                if output.mm_cache_miss_hashes:
                    raise self._on_image_miss()
                step.finish = check_finish(str(output.finish_reason))
            except TokenwayError as error:
                self.inbox.fail(error)
                return
        self.inbox.put(step)

    def _switch_to(self, version: str | None) -> list[WeightSpan]:
        ended = [span._replace(end=min(span.end, self.tokens)) for span in self._versions]
        self._versions = ended if version is None else [*ended, WeightSpan(version, self.tokens)]
        self.version = version
        return self._versions

    def put(self, final: Any) -> None:
        """Called by vLLM's output processor, with an error or with a last output that we have."""
        if isinstance(final, Exception):
            self.is_done = True
            self.inbox.fail(self._translate(final))


class _Logprobs(Sequence[Logprob]):
    """Kept as vLLM's arrays until they are read: as objects they take ten times the memory.

    Each row holds the token itself and then the likeliest ones.
    """

    def __init__(self, ids: Any, values: Any, ranks: Any = None) -> None:
        self._ids, self._values, self._ranks = ids, values, ranks

    @classmethod
    def of(cls, table: Any, count: int, ranks: Any = None) -> Self:
        """The table's rows are as wide as any request of the batch has asked for."""
        ids, values = np.asarray(table.logprob_token_ids), np.asarray(table.logprobs)
        # Copies, since a view would keep the whole batch in memory.
        return cls(ids[:, : count + 1].copy(), values[:, : count + 1].copy(), ranks)

    def __add__(self, later: Self) -> Self:
        ids = np.concatenate([self._ids, later._ids])
        return type(self)(ids, np.concatenate([self._values, later._values]))

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, place: Any) -> Any:
        ids, values = self._ids[place].tolist(), self._values[place].tolist()
        rank = None if self._ranks is None else int(self._ranks[place])
        return to_logprob(ids[0], zip(ids, values, strict=True), len(ids) - 1, rank)


class OutputLoop:
    def __init__(self, llm: Any, prefills: Prefills) -> None:
        self._llm = llm
        self._prefills = prefills
        self._statistics = Statistics(llm) if llm.logger_manager else None
        self._running: dict[str, Running] = {}
        self._batches = Batches(llm.engine_core, self._process)
        # Replacing it before it has first run. `llm.errored` goes by this task.
        llm.output_handler.cancel()
        llm.output_handler = asyncio.create_task(self._await_failure())

    async def start(self) -> None:
        await self._batches.start()

    def add(
        self,
        request: EngineRequest,
        core_request: Any,
        inbox: Inbox,
        translate: Callable[[Exception], TokenwayError],
        on_image_miss: Callable[[], TokenwayError],
    ) -> Running:
        processor, core_id = self._llm.output_processor, core_request.request_id
        mode = self._llm.model_config.logprobs_mode
        running = Running(
            request, len(core_request.prompt_token_ids), inbox, translate, on_image_miss, mode
        )
        processor.add_request(core_request, None, None, 0, running)
        state, self._running[core_id] = processor.request_states[core_id], running
        running.stats, running.adapter = state.stats, state.lora_name
        return running

    def remove(self, core_id: str) -> None:
        del self._running[core_id]

    async def _await_failure(self) -> None:
        error = await self._batches.failure
        if not isinstance(error, EngineDeadError):
            logger.error("reading vLLM's outputs failed", exc_info=error)
        self._llm.output_processor.propagate_error(EngineDeadError())

    def _process(self, batch: Any, is_behind: bool) -> None:
        llm, now, version = self._llm, batch.timestamp, batch.weight_version
        processor, for_processor = llm.output_processor, []
        stats = IterationStats() if batch.outputs and llm.collect_stats else None
        loras = processor.lora_states
        for place, output in enumerate(batch.outputs):
            running, ids = self._running.get(output.request_id), output.new_token_ids
            if running and output.error is None:
                is_lone = len(ids) == 1 and output.finish_reason is None and running.is_plain
                is_quick = is_lone and not is_behind and version == running.version
                if not (is_quick and running.inbox.offer(ids[0])):
                    running.receive(batch, place)
                running.tokens += len(ids)
                if running.is_decoding and not running.is_done:
                    if stats:
                        stats.update_from_output(
                            output, now, False, running.stats, loras, running.adapter
                        )
                    continue
                running.is_decoding = True
                if ids:
                    self._prefills.end(running.key)
            if output.mm_cache_miss_hashes:
                llm.renderer.queue_mm_cache_invalidations(output.mm_cache_miss_hashes)
            # We have them; the processor would only build its own copy.
            output.new_prompt_logprobs_tensors = output.routed_experts = None
            for_processor.append(output)
        if for_processor:
            processor.process_outputs(for_processor, now, stats)
        processor.update_scheduler_stats(batch.scheduler_stats)
        if self._statistics:
            self._statistics.add(batch.scheduler_stats, stats, batch.engine_index)


class Batches:
    """Gets the core's batches with one wake-up each, in place of vLLM's two and its futures.

    vLLM's own task still decodes them, and answers utility calls. It is only given another socket
    to read and another queue to fill.
    """

    def __init__(self, core: Any, on_batch: Callable[[Any, bool], None]) -> None:
        """`on_batch` also learns whether the next batch has arrived already."""
        self._core = core
        self._on_batch = on_batch
        self._socket: Any = zmq.Socket.shadow(core.resources.output_socket)
        self._loop = asyncio.get_running_loop()
        self._readable: asyncio.Future[None] | None = None
        self._has_more = True
        self.failure: asyncio.Future[Exception] = self._loop.create_future()
        """What has ended the reading."""

    async def start(self) -> None:
        """vLLM's task must have run by now, and no call to the engine may be under way."""
        core, resources = self._core, self._core.resources
        resources.output_queue_task.cancel()
        await asyncio.wait([resources.output_queue_task])
        own_socket, resources.output_socket = resources.output_socket, self
        core.outputs_queue, resources.output_queue_task = self, None
        core._ensure_output_queue_task()
        resources.output_socket = own_socket
        # This replaces the reader of vLLM's socket, which removes it when it is closed.
        self._loop.add_reader(own_socket.FD, self._on_signal)

    def _on_signal(self) -> None:
        # The descriptor only says that something has changed, until the socket is asked what.
        self._has_more = bool(self._socket.getsockopt(_EVENTS) & _READABLE)
        if self._has_more and self._readable and not self._readable.done():
            self._readable.set_result(None)

    async def recv_multipart(self, copy: bool) -> list[zmq.Frame]:
        while True:
            if not self._has_more:
                self._readable = self._loop.create_future()
                await self._readable
            try:
                frames = [self._socket.recv(_AT_ONCE, copy=False)]
            except zmq.Again:
                self._has_more = False
                continue
            while frames[-1].more:
                frames.append(self._socket.recv(_AT_ONCE, copy=False))
            self._has_more = bool(self._socket.getsockopt(_EVENTS) & _READABLE)
            return frames

    def put_nowait(self, batch: Any) -> None:
        if not isinstance(batch, Exception):
            self._on_batch(batch, self._has_more)
        elif not self.failure.done():
            self.failure.set_result(batch)
