"""vLLM's `AsyncLLM`, in this process."""

import asyncio
import base64
import io
from collections.abc import AsyncGenerator
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
from vllm import AsyncEngineArgs, SamplingParams, envs
from vllm.exceptions import GracefulHTTPError, VLLMClientError, VLLMError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from tokenway.conversation import Image
from tokenway.engines.base import Engine, EngineRequest, Step
from tokenway.engines.vllm_outputs import Inbox, OutputLoop
from tokenway.engines.vllm_params import refusal, sampling_params
from tokenway.errors import (
    GenerationFailed,
    InvalidRequest,
    Overloaded,
    SetupError,
    TokenwayError,
    Unavailable,
)

_DEAD = "The vLLM engine has died."
# These would change the prompt or the defaults behind the gateway's back, or do nothing.
_OURS = ("model", "tokenizer", "revision", "generation_config", "override_generation_config")


class VllmEngine(Engine):
    _llm: Any = None

    async def start(self) -> None:
        settings = self.settings
        parser = AsyncEngineArgs.add_cli_args(
            FlexibleArgumentParser(prog="tokenway serve MODEL --")
        )
        arguments = parser.parse_args(settings.engine_args)
        for name in _OURS:
            if getattr(arguments, name) != parser.get_default(name):
                flag = "--" + name.replace("_", "-")
                raise SetupError(
                    f"{flag} cannot follow --: tokenway reads the model's files itself."
                )
        arguments.model, arguments.revision = settings.model, settings.revision
        arguments.served_model_name = [settings.name]
        arguments.trust_remote_code |= settings.trust_remote_code
        arguments.max_model_len = settings.max_model_len or arguments.max_model_len
        self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(arguments))
        self.context_length = self._llm.model_config.max_model_len
        self.takes_images = self._llm.model_config.is_multimodal_model
        envs.enable_envs_cache()
        self._outputs = OutputLoop(self._llm)
        self._tasks = await self._llm.get_supported_tasks()

    async def close(self) -> None:
        if self._llm:
            self._llm.shutdown()

    def problem(self) -> str | None:
        return _DEAD if self._llm.errored else None

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        llm, inbox, core_id = self._llm, Inbox(request), None
        try:
            core_request = await self._core_request(request)
            if llm.errored:
                raise EngineDeadError
            llm.check_admission(request_id=core_request.request_id)
            core_id, prompt_tokens = core_request.request_id, len(core_request.prompt_token_ids)
            self._outputs.inboxes[core_id] = inbox
            llm.output_processor.add_request(core_request, None, None, 0, inbox)
            # As an array the ids are sent without becoming a Python object each.
            core_request.prompt_token_ids = np.asarray(core_request.prompt_token_ids, np.int32)
            await llm.engine_core.add_request_async(core_request)
            while True:
                if news := inbox.news():
                    await news
                step = inbox.take()
                if request.images:
                    step.prompt_tokens = prompt_tokens
                yield step
                if step.finish:
                    return
        except (VLLMError, EngineDeadError, ValueError) as error:
            raise _translate(error) from error
        finally:
            if core_id is not None:
                del self._outputs.inboxes[core_id]
                if not inbox.is_done and not llm.errored:
                    await llm.abort(core_id, internal=True)

    async def _core_request(self, request: EngineRequest) -> Any:
        if request.images:
            prompt = await self._expand_images(request)
        else:
            # vLLM checks ids one by one. We have checked the length, and the largest id will do.
            largest = int(np.asarray(request.prompt).max())
            prompt = tokens_input([largest], cache_salt=request.cache_salt)
        processor = self._llm.input_processor
        core_request = processor.process_inputs(
            request.id, prompt, self._params(request), self._tasks, priority=request.priority
        )
        processor.assign_request_id(core_request)
        core_request.reasoning_ended = True
        if not request.images:
            core_request.prompt_token_ids = request.prompt
        return core_request

    def _params(self, request: EngineRequest) -> Any:
        params = {"max_tokens": None, **sampling_params(request, self.model.vocabulary)}
        if wanted := params.get("structured_outputs"):
            params["structured_outputs"] = StructuredOutputsParams(**wanted)
        return SamplingParams(
            **params, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, skip_clone=True
        )

    async def _expand_images(self, request: EngineRequest) -> Any:
        images = await asyncio.to_thread(lambda: [_open(image) for image in request.images])
        prompt = {"prompt_token_ids": list(request.prompt), "multi_modal_data": {"image": images}}
        salt = {"cache_salt": request.cache_salt} if request.cache_salt else {}
        (expanded,) = await self._llm.renderer.render_cmpl_async([prompt | salt])
        return expanded


def _open(image: Image) -> PIL.Image.Image:
    try:
        file = io.BytesIO(base64.b64decode(image.url.partition(",")[2]))
        picture = PIL.ImageOps.exif_transpose(PIL.Image.open(file)).convert("RGBA")
    except OSError:
        raise InvalidRequest("An image is damaged.", "messages") from None
    # Transparency becomes white, as it does on a vLLM server.
    white = PIL.Image.new("RGBA", picture.size, "white")
    return PIL.Image.alpha_composite(white, picture).convert("RGB")


def _translate(error: Exception) -> TokenwayError:
    if isinstance(error, EngineDeadError):
        return Unavailable(_DEAD)
    if isinstance(error, GracefulHTTPError):
        return Overloaded(str(error))
    if isinstance(error, VLLMClientError | ValueError):
        return refusal(str(error), getattr(error, "parameter", None))
    return GenerationFailed("The engine failed on this request.")
