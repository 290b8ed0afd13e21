"""Generates through `AsyncLLM.generate`, which is vLLM's public interface."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any
from weakref import WeakKeyDictionary

from vllm import SamplingParams, exceptions
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.exceptions import EngineDeadError

from tokenway.core.conversation import Image
from tokenway.core.errors import (
    GenerationFailed,
    Overloaded,
    TokenwayError,
    Unavailable,
)
from tokenway.core.grammar import Grammar
from tokenway.core.sampling import PackedLogprobs
from tokenway.engines.base import (
    EngineRequest,
    Receiver,
    RequestGroup,
    Step,
    WeightSpan,
    push_all,
)
from tokenway.engines.pictures import open_picture
from tokenway.engines.replicas.routing import Ranks
from tokenway.engines.vllm.health import Prefills
from tokenway.engines.vllm_params import (
    SharedGrammars,
    check_finish,
    refusal,
    sampling_params,
    to_logprob,
)
from tokenway.engines.xgrammar import structural_tag
from tokenway.tokens.vocabulary import Vocabulary

DEAD = "The vLLM engine has died."
# Looked up by name, since releases differ in which of them they have.
_FULL: Any = getattr(exceptions, "GracefulHTTPError", ())
_REFUSED: Any = getattr(exceptions, "VLLMClientError", ValueError)
_IMAGE_RETRIES = 3


class ImagesMissing(GenerationFailed):
    """vLLM takes an image for sent once it is expanded, even if that request is then refused.

    The engine ends the next request with that image at once, whereupon vLLM forgets the image.
    """

    def __init__(self) -> None:
        super().__init__("The engine failed on this request's images.")


class PublicClient:
    def __init__(self, llm: Any, vocabulary: Vocabulary, prefills: Prefills) -> None:
        self.llm = llm
        self.prefills = prefills
        """It is told when a request's first output comes."""
        parallel = llm.vllm_config.parallel_config
        count = parallel.data_parallel_size
        if parallel.local_engines_only:  # A load balancer in front chooses the host.
            count = parallel.data_parallel_size_local
        self._ranks = Ranks()
        self._ranks.set(range(count))
        self.adapters: Mapping[str | None, Any] = {}
        """A `LoRARequest` for each name, and None for None."""
        self.vocabulary = vocabulary
        self.grammars = SharedGrammars(self.structured_outputs)
        self._expanded: WeakKeyDictionary[RequestGroup, tuple[int, asyncio.Task[Any]]] = (
            WeakKeyDictionary()
        )

    async def start(self) -> None:
        """There is nothing to set up."""

    def structured_outputs(self, grammar: Grammar) -> Any:
        return StructuredOutputsParams(structural_tag=structural_tag(grammar, self.vocabulary))

    async def push(self, request: EngineRequest, receiver: Receiver) -> None:
        with self._ranks.place(request.affinity) as rank:
            for _ in range(_IMAGE_RETRIES if request.images else 0):
                expansion = self._expansion(request)
                try:
                    await self.run(request, receiver, rank)
                    return
                except ImagesMissing:
                    # Another choice may have had them expanded again already.
                    if self._expanded.get(request.group) == (len(request.prompt), expansion):
                        del self._expanded[request.group]
            await self.run(request, receiver, rank)

    async def run(self, request: EngineRequest, receiver: Receiver, rank: int | None) -> None:
        await push_all(self._generate(request, rank), receiver)

    async def _generate(
        self, request: EngineRequest, rank: int | None
    ) -> AsyncGenerator[Step, None]:
        sampling, is_first = request.sampling, True
        try:
            params = SamplingParams(
                **{"max_tokens": None, **sampling_params(sampling)},
                structured_outputs=request.grammar and await self.grammars.get(request.grammar),
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
            )
            prompt = (
                await self.with_images(request)
                if request.images
                else tokens_input(request.prompt.tolist(), cache_salt=request.cache_salt)
            )
            outputs = self.llm.generate(
                prompt,
                params,
                request.id,
                lora_request=self.adapters[request.adapter],
                priority=request.priority,
                data_parallel_rank=rank,
                reasoning_ended=True,
            )
            async with aclosing(outputs):
                async for output in outputs:
                    (choice,) = output.outputs
                    ids = list(choice.token_ids)
                    if request.images and is_first and not ids and choice.finish_reason == "error":
                        raise ImagesMissing
                    step = Step(ids, finish=check_finish(choice.finish_reason))
                    if step.finish:
                        step.weight_versions = _weight_versions(choice)
                    if sampling.logprobs is not None:
                        step.logprobs = _logprobs(ids, choice.logprobs or (), sampling.logprobs)
                        step.logprobs_mode = getattr(self.llm.model_config, "logprobs_mode", None)
                    if is_first:
                        self.prefills.end(id(request))
                        is_first, step.cached_tokens = False, output.num_cached_tokens
                        step.prompt_tokens = len(prompt["prompt_token_ids"])
                        if (count := sampling.prompt_logprobs) is not None:
                            step.prompt_logprobs = await asyncio.to_thread(
                                _logprobs, request.prompt[1:], output.prompt_logprobs[1:], count
                            )
                    yield step
        except TokenwayError:
            raise
        except Exception as error:
            raise self.translate(error) from error

    async def with_images(self, request: EngineRequest) -> Any:
        """The prompt with its placeholders expanded, once for all the choices that have it."""
        return await asyncio.shield(self._expansion(request))

    def _expansion(self, request: EngineRequest) -> asyncio.Task[Any]:
        length, work = self._expanded.get(request.group, (0, None))
        if work is None or length != len(request.prompt):
            work = asyncio.create_task(
                self._expand(request.prompt, request.images, request.cache_salt)
            )
            self._expanded[request.group] = (len(request.prompt), work)
        return work

    async def _expand(self, ids: Sequence[int], images: Sequence[Image], salt: str | None) -> Any:
        pictures = await asyncio.to_thread(lambda: [open_picture(image) for image in images])
        prompt = {"prompt_token_ids": list(ids), "multi_modal_data": {"image": pictures}}
        (expanded,) = await self.llm.renderer.render_cmpl_async(
            [prompt | ({"cache_salt": salt} if salt else {})]
        )
        return expanded

    def translate(self, error: Exception) -> TokenwayError:
        if self.llm.errored or isinstance(error, EngineDeadError):
            return Unavailable(DEAD)
        if isinstance(error.__cause__, ValueError) and not str(error):
            error = error.__cause__  # `generate` wraps the refusals that lack a class of their own.
        if isinstance(error, _FULL):
            return Overloaded(str(error))
        if isinstance(error, (_REFUSED, ValueError)):
            return refusal(str(error), getattr(error, "parameter", None))
        return GenerationFailed("The engine failed on this request.")


def _weight_versions(choice: Any) -> list[WeightSpan] | None:
    spans = getattr(choice, "weight_versions", None)
    return [WeightSpan(span.version, span.start, span.end) for span in spans] if spans else None


def _logprobs(ids: Sequence[int], rows: Any, count: int) -> PackedLogprobs:
    return PackedLogprobs(
        to_logprob(
            id, ((other, entry.logprob) for other, entry in row.items()), count, row[id].rank
        )
        for id, row in zip(ids, rows, strict=True)
    )
