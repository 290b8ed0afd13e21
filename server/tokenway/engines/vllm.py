"""vLLM's `AsyncLLM`, in this process."""

import asyncio
import base64
import io
from collections.abc import AsyncGenerator
from typing import Any

import PIL.Image
import PIL.ImageOps
from vllm import AsyncEngineArgs, SamplingParams
from vllm.exceptions import GracefulHTTPError, VLLMClientError, VLLMError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from tokenway.conversation import Image
from tokenway.engines.base import Engine, EngineRequest, Step
from tokenway.engines.vllm_params import check_finish, refusal, sampling_params, to_logprob
from tokenway.errors import (
    GenerationFailed,
    InvalidRequest,
    Overloaded,
    SetupError,
    TokenwayError,
    Unavailable,
)
from tokenway.sampling import Logprob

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
        # This also starts vLLM's output loop, which is what notices a dead engine.
        await self._llm.get_supported_tasks()

    async def close(self) -> None:
        if self._llm:
            self._llm.shutdown()

    def problem(self) -> str | None:
        return _DEAD if self._llm.errored else None

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        sampling = request.sampling
        outputs, finish = None, None
        try:
            # The queue behind `AsyncLLM.generate`, which saves a generator hop on every token.
            outputs = await self._llm.add_request(
                request.id,
                await self._input(request),
                self._params(request),
                priority=request.priority,
                reasoning_ended=True,
            )
            is_first = True
            while not finish:
                output = outputs.get_nowait() or await outputs.get()
                choice = output.outputs[0]
                finish = choice.finish_reason
                step = Step(choice.token_ids, None, finish and check_finish(finish))
                if sampling.logprobs is not None:
                    step.logprobs = _logprobs(choice.token_ids, choice.logprobs, sampling.logprobs)
                if is_first:
                    is_first = False
                    step.cached_tokens = output.num_cached_tokens
                    step.prompt_tokens = len(output.prompt_token_ids)
                    if (count := sampling.prompt_logprobs) is not None:
                        ids, rows = output.prompt_token_ids[1:], output.prompt_logprobs[1:]
                        step.prompt_logprobs = _logprobs(ids, rows, count)
                yield step
        except (VLLMError, EngineDeadError, ValueError) as error:
            raise _translate(error) from error
        finally:
            if outputs is not None and not finish and not self._llm.errored:
                await self._llm.abort(outputs.request_id, internal=True)

    def _params(self, request: EngineRequest) -> Any:
        params = {"max_tokens": None, **sampling_params(request, self.model.vocabulary)}
        if wanted := params.get("structured_outputs"):
            params["structured_outputs"] = StructuredOutputsParams(**wanted)
        return SamplingParams(
            **params, detokenize=False, output_kind=RequestOutputKind.DELTA, skip_clone=True
        )

    async def _input(self, request: EngineRequest) -> Any:
        ids = request.prompt.tolist()
        if not request.images:
            return tokens_input(ids, cache_salt=request.cache_salt)
        images = await asyncio.to_thread(lambda: [_open(image) for image in request.images])
        prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": images}}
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


def _logprobs(token_ids: list[int], rows: Any, count: int) -> list[Logprob]:
    return [
        to_logprob(token_id, ((id, entry.logprob) for id, entry in row.items()), count)
        for token_id, row in zip(token_ids, rows or (), strict=False)
    ]


def _translate(error: Exception) -> TokenwayError:
    if isinstance(error, EngineDeadError):
        return Unavailable(_DEAD)
    if isinstance(error, GracefulHTTPError):
        return Overloaded(str(error))
    if isinstance(error, VLLMClientError | ValueError):
        return refusal(str(error), getattr(error, "parameter", None))
    return GenerationFailed("The engine failed on this request.")
