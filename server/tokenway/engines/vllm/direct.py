"""Hands requests straight to vLLM's engine core. These are internals of the tested release."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import numpy as np
from vllm import SamplingParams, envs
from vllm.exceptions import VLLMError
from vllm.inputs import tokens_input
from vllm.logger import configure_logging_from_args
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError

from tokenway.core.grammar import Grammar
from tokenway.engines.base import EngineRequest
from tokenway.engines.inbox import Inbox
from tokenway.engines.vllm.outputs import OutputLoop
from tokenway.engines.vllm.public import PublicClient
from tokenway.engines.vllm_params import sampling_params

__all__ = ["DirectClient", "configure_logging_from_args"]


class DirectClient(PublicClient):
    async def start(self) -> None:
        envs.enable_envs_cache()
        self._outputs = OutputLoop(self.llm, self.prefills)
        self._tasks = await self.llm.get_supported_tasks()
        await self._outputs.start()

    def structured_outputs(self, grammar: Grammar) -> Any:
        """Validated here, since vLLM would do it on the event loop, and for every choice."""
        # Under --return-sampling-mask, vLLM refuses parameters without `top_k`.
        params = SamplingParams(top_k=1, structured_outputs=super().structured_outputs(grammar))
        checked = self.llm.input_processor.process_inputs(
            "", tokens_input([0]), params, self._tasks
        )
        return checked.sampling_params.structured_outputs

    @asynccontextmanager
    async def feeding(
        self, inbox: Inbox, request: EngineRequest, rank: int | None
    ) -> AsyncIterator[None]:
        llm = self.llm
        try:
            prompt = await self._prompt(request)
            core_request = await self._core_request(request, prompt, rank)
            if llm.errored:
                raise EngineDeadError
            llm.check_admission(request_id=core_request.request_id)
        except (VLLMError, ValueError) as error:
            raise self.translate(error) from error
        on_miss = partial(self.images_missing, request, prompt)
        running = self._outputs.add(request, core_request, inbox, self.translate, on_miss)
        try:
            # As an array the ids are sent without becoming a Python object each.
            core_request.prompt_token_ids = np.asarray(core_request.prompt_token_ids, np.int32)
            try:
                await llm.engine_core.add_request_async(core_request)
            except (VLLMError, ValueError) as error:
                raise self.translate(error) from error
            yield
        finally:
            self._outputs.remove(core_request.request_id)
            if not running.is_done and not llm.errored:
                await llm.abort(core_request.request_id, internal=True)

    async def wind_up(self, request: EngineRequest) -> bool:
        return False  # Every step has come with its reports.

    async def _prompt(self, request: EngineRequest) -> Any:
        if request.images:
            return await self.with_images(request)
        # vLLM checks ids one by one. We have checked the length, and the largest id will do.
        return tokens_input([int(np.asarray(request.prompt).max())], cache_salt=request.cache_salt)

    async def _core_request(self, request: EngineRequest, prompt: Any, rank: int | None) -> Any:
        values = {"max_tokens": None, **sampling_params(request.sampling)}
        # vLLM would compare it with the length of a prompt that it has not been shown.
        experts_start = None if request.images else values.pop("routed_experts_prompt_start", None)
        params = SamplingParams(
            **values, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, skip_clone=True
        )
        processor = self.llm.input_processor
        core_request = processor.process_inputs(
            request.id,
            prompt,
            params,
            self._tasks,
            lora_request=self.adapter(request.adapter),
            priority=request.priority,
            data_parallel_rank=rank,
        )
        processor.assign_request_id(core_request)
        core_request.reasoning_ended = True
        if experts_start:
            core_request.sampling_params.routed_experts_prompt_start = experts_start
        if request.grammar is not None:
            core_request.sampling_params.structured_outputs = await self.grammars.get(
                request.grammar
            )
        if not request.images:
            core_request.prompt_token_ids = request.prompt
        return core_request
