"""Shorter embeddings, from a model that was trained to give them (a Matryoshka model)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokenway.core.errors import InvalidRequest
from tokenway.engines.base import Engine, PoolingRequest, Vector
from tokenway.engines.hf_overrides import hf_overrides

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
    config = engine.model.files.config | hf_overrides(engine.settings.engine_args)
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
