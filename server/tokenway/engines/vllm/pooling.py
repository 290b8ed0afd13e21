"""Embeds and scores through `AsyncLLM.encode`, which is vLLM's public interface."""

import asyncio
from typing import Any

import numpy as np
from vllm import PoolingParams
from vllm.inputs import tokens_input

from tokenway.core.errors import SetupError
from tokenway.engines.base import PoolingInput, PoolingRequest, Vector
from tokenway.formats.purpose import Purpose

_TASKS = {"generate": "generate", "embed": "embed", "rank": "classify"}


async def check_purpose(llm: Any, purpose: Purpose) -> None:
    if _TASKS[purpose] not in (tasks := await llm.get_supported_tasks()):
        raise SetupError(
            f"tokenway takes this model to {purpose}, but vLLM offers: {', '.join(tasks)}. "
            "Say what it is for with --runner or --convert, before any --."
        )
    if purpose == "rank" and (labels := llm.model_config.hf_config.num_labels) != 1:
        raise SetupError(f"A model that ranks gives one score, and this one gives {labels}.")


async def pool(llm: Any, request: PoolingRequest, purpose: Purpose, adapter: Any) -> list[Vector]:
    async def encode(place: int, input: PoolingInput) -> Vector:
        params = PoolingParams(task=_TASKS[purpose], dimensions=request.dimensions)
        if input.second_start is not None:
            params.extra_kwargs = {
                "compressed_token_type_ids": (input.second_start, len(input.ids))
            }
        prompt = tokens_input(input.ids.tolist(), cache_salt=request.cache_salt)
        outputs = llm.encode(
            prompt, params, f"{request.id}-{place}", lora_request=adapter, priority=request.priority
        )
        *_, last = [output async for output in outputs]
        return np.asarray(last.outputs.data.float().reshape(-1), np.float32)

    tasks = [asyncio.create_task(encode(*each)) for each in enumerate(request.inputs)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:  # Cancelling aborts it in the engine.
            task.cancel()
