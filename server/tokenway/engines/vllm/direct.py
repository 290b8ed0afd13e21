"""Hands requests straight to vLLM's engine core. These are internals of the tested release."""

from typing import Any

import numpy as np
from vllm import SamplingParams, envs
from vllm.exceptions import VLLMError
from vllm.inputs import tokens_input
from vllm.logger import configure_logging_from_args
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError

from tokenway.core.grammar import Grammar
from tokenway.engines.base import EngineRequest, Receiver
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
        params = SamplingParams(structured_outputs=super().structured_outputs(grammar))
        checked = self.llm.input_processor.process_inputs(
            "", tokens_input([0]), params, self._tasks
        )
        return checked.sampling_params.structured_outputs

    async def run(self, request: EngineRequest, receiver: Receiver, rank: int | None) -> None:
        llm, inbox = self.llm, Inbox(receiver, is_watched=request.is_watched)
        try:
            core_request = await self._core_request(request, rank)
            if llm.errored:
                raise EngineDeadError
            llm.check_admission(request_id=core_request.request_id)
        except (VLLMError, ValueError) as error:
            raise self.translate(error) from error
        core_id = core_request.request_id
        running = self._outputs.add(request, core_request, inbox, self.translate)
        try:
            # As an array the ids are sent without becoming a Python object each.
            core_request.prompt_token_ids = np.asarray(core_request.prompt_token_ids, np.int32)
            try:
                await llm.engine_core.add_request_async(core_request)
            except (VLLMError, ValueError) as error:
                raise self.translate(error) from error
            await inbox.deliver()
        finally:
            self._outputs.remove(core_id)
            if not running.is_done and not llm.errored:
                await llm.abort(core_id, internal=True)

    async def _core_request(self, request: EngineRequest, rank: int | None) -> Any:
        if request.images:
            prompt = await self.with_images(request)
        else:
            # vLLM checks ids one by one. We have checked the length, and the largest id will do.
            largest = int(np.asarray(request.prompt).max())
            prompt = tokens_input([largest], cache_salt=request.cache_salt)
        params = SamplingParams(
            **{"max_tokens": None, **sampling_params(request.sampling)},
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            skip_clone=True,
        )
        processor = self.llm.input_processor
        core_request = processor.process_inputs(
            request.id,
            prompt,
            params,
            self._tasks,
            lora_request=self.adapters[request.adapter],
            priority=request.priority,
            data_parallel_rank=rank,
        )
        processor.assign_request_id(core_request)
        core_request.reasoning_ended = True
        if request.grammar is not None:
            core_request.sampling_params.structured_outputs = await self.grammars.get(
                request.grammar
            )
        if not request.images:
            core_request.prompt_token_ids = request.prompt
        return core_request
