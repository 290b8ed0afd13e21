"""All the inputs of one request to embed or to rank, from their ids to their results."""

import asyncio
import hashlib
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tokenway.config.limits import Limits
from tokenway.config.vllm_flags import hf_overrides
from tokenway.core.errors import Interrupted, InvalidRequest, Overloaded, TokenwayError
from tokenway.core.events import Finish
from tokenway.engines.base import Engine, PoolingInput, PoolingRequest, RequestGroup, Vector
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.choice import Choice
from tokenway.pipeline.job import NUMBER_BYTES, Usage
from tokenway.pipeline.retries import Retries
from tokenway.pipeline.task import PoolingTask
from tokenway.pipeline.transcript import Transcript

_BATCH_INPUTS, _BATCH_TOKENS = 64, 32_768
_BATCHES_AT_ONCE = 4
"""Enough to keep a GPU busy, while other requests still get in between."""


class PoolingJob:
    """It has what the gateway asks of a `Job`, but samples nothing."""

    choices: Sequence[Choice] = ()
    finishes: Sequence[Finish] = ()
    transcripts: Sequence[Transcript] = ()

    def __init__(
        self,
        engine: Engine,
        task: PoolingTask,
        inputs: Sequence[PoolingInput],
        salt: str | None,
        adapter: str | None,
    ) -> None:
        self._engine = engine
        self._inputs = inputs
        self._dimensions = task.dimensions
        self._field = task.field
        self._ranks_by_similarity = (
            task.query is not None and engine.model_format.purpose == "embed"
        )
        self.has_started = False

        def describe() -> bytes:
            digest = hashlib.sha256(repr((engine.settings.name, salt)).encode())
            for input in inputs:
                digest.update(input.ids)
            return digest.digest()

        self.group = RequestGroup(describe)
        id = secrets.token_hex(12)
        self._requests = [
            PoolingRequest(f"{id}-{place}", batch, salt, task.priority, self.group, adapter)
            for place, batch in enumerate(_batches(inputs))
        ]

    def usage(self) -> Usage:
        return Usage(sum(len(input.ids) for input in self._inputs))

    cost = usage

    def transcripts_of(self, vectors: Sequence[Vector]) -> list[Transcript]:
        return []

    async def collect(self, limits: Limits) -> list[Vector]:
        """An embedding for each input, or a score for each document."""
        results: list[Sequence[Vector]] = [() for _ in self._requests]
        waiting = enumerate(self._requests)

        async def work() -> None:
            for place, request in waiting:
                results[place] = await self._pool(request)
                size = NUMBER_BYTES * len(results[place][0]) * len(self._inputs)
                check_limit(size, limits, "max_reply_bytes", self._field)
                self.has_started = True

        try:
            async with asyncio.TaskGroup() as group:
                for _ in self._requests[:_BATCHES_AT_ONCE]:
                    group.create_task(work())
        except* TokenwayError as errors:
            raise errors.exceptions[0] from None
        vectors = [vector for batch in results for vector in batch]
        if not self._ranks_by_similarity:
            return vectors
        query = unit(vectors.pop())
        return [np.atleast_1d(unit(vector) @ query) for vector in vectors]

    async def _pool(self, request: PoolingRequest) -> Sequence[Vector]:
        retries = Retries(self.group)
        while True:
            request = replace(request, failures=retries.failures)
            try:
                if self._dimensions is None:
                    return await self._engine.pool(request)
                return await shortened(self._engine, request, self._dimensions)
            except (Interrupted, Overloaded) as error:
                await retries.wait_or_raise(error)


def _batches(inputs: Sequence[PoolingInput]) -> Iterator[list[PoolingInput]]:
    batch: list[PoolingInput] = []
    tokens = 0
    for input in inputs:
        if batch and (len(batch) == _BATCH_INPUTS or tokens + len(input.ids) > _BATCH_TOKENS):
            yield batch
            batch, tokens = [], 0
        batch.append(input)
        tokens += len(input.ids)
    yield batch


_ADVICE = (
    "Leave out `dimensions`. If the model was trained for that length, serve it with "
    """--hf-overrides '{"is_matryoshka": true}', or with its `matryoshka_dimensions`."""
)


async def shortened(engine: Engine, request: PoolingRequest, dimensions: int) -> Sequence[Vector]:
    """The engine is asked first, since only a replica knows the overrides that it was given."""
    try:
        vectors = await engine.pool(replace(request, dimensions=dimensions))
    except InvalidRequest as refusal:
        # vLLM also refuses the full length, which many clients always send.
        if len((vectors := await engine.pool(request))[0]) != dimensions:
            _check_length(len(vectors[0]), dimensions)
            raise InvalidRequest(f"{refusal.message} {_ADVICE}", "dimensions") from None
    if (length := len(vectors[0])) == dimensions:
        return vectors
    _check_length(length, dimensions)
    _check_is_trained_for(engine, length, dimensions)
    return [_head(vector, dimensions) for vector in vectors]


def _check_length(length: int, dimensions: int) -> None:
    if dimensions > length:
        raise InvalidRequest(f"This model's embeddings have {length} dimensions.", "dimensions")


def _check_is_trained_for(engine: Engine, length: int, dimensions: int) -> None:
    config = engine.model_format.files.config | hf_overrides(engine.settings.engine_args)
    if listed := config.get("matryoshka_dimensions"):
        if dimensions not in listed:
            raise InvalidRequest(
                f"This model was trained for the dimensions {listed}. Ask for one of those, or "
                "leave out `dimensions`.",
                "dimensions",
            )
    elif not config.get("is_matryoshka"):
        raise InvalidRequest(
            f"This model is not marked as a Matryoshka model, so its {length} dimensions cannot "
            f"be cut. {_ADVICE}",
            "dimensions",
        )


def _head(vector: Vector, dimensions: int) -> Vector:
    """As with OpenAI, a vector of length 1 is scaled to have that length again."""
    head = vector[:dimensions].copy()
    return unit(head) if abs(np.linalg.norm(vector) - 1) < 0.02 else head


def unit(vector: Vector) -> Vector:
    return vector / np.float32(max(float(np.linalg.norm(vector)), 1e-12))
