"""Generates through `AsyncLLM.generate`, which is vLLM's public interface."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from vllm import SamplingParams, exceptions
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.exceptions import EngineDeadError

from tokenway.core.conversation import Image
from tokenway.core.errors import (
    Aborted,
    GenerationFailed,
    Overloaded,
    Paused,
    TokenwayError,
    Unavailable,
    UnknownModel,
)
from tokenway.core.grammar import Grammar
from tokenway.core.sampling import PackedLogprobs, Sampling
from tokenway.engines.base import (
    EngineRequest,
    RequestGroup,
    Step,
    WeightSpan,
)
from tokenway.engines.inbox import Inbox
from tokenway.engines.pictures import open_picture
from tokenway.engines.vllm.health import Prefills
from tokenway.engines.vllm_params import (
    check_finish,
    refusal,
    sampling_params,
    to_logprob,
)
from tokenway.engines.xgrammar import SharedGrammars, structural_tag
from tokenway.tokens.vocabulary import Vocabulary

DEAD = "The vLLM engine has died."
# Looked up by name, since releases differ in which of them they have.
_FULL: Any = getattr(exceptions, "GracefulHTTPError", ())
_REFUSED: Any = getattr(exceptions, "VLLMClientError", ValueError)


class PublicClient:
    def __init__(self, llm: Any, vocabulary: Vocabulary, prefills: Prefills) -> None:
        self.llm = llm
        self.prefills = prefills
        """It is told when a request's first output comes."""
        parallel = llm.vllm_config.parallel_config
        count = parallel.data_parallel_size
        if parallel.local_engines_only:  # A load balancer in front chooses the host.
            count = parallel.data_parallel_size_local
        self.rank_numbers = range(count)
        self.adapters: dict[str | None, Any] = {None: None}
        """A `LoRARequest` for each name, and None for None."""
        self.vocabulary = vocabulary
        self.grammars = SharedGrammars(self.structured_outputs)
        self._expanded: WeakKeyDictionary[RequestGroup, tuple[int, asyncio.Task[Any]]] = (
            WeakKeyDictionary()
        )

    async def start(self) -> None:
        """There is nothing to set up."""

    def adapter(self, name: str | None) -> Any:
        if name not in self.adapters:
            raise UnknownModel(f"The adapter {name!r} has been unloaded.", "model")
        return self.adapters[name]

    def structured_outputs(self, grammar: Grammar) -> Any:
        return StructuredOutputsParams(structural_tag=structural_tag(grammar, self.vocabulary))

    @asynccontextmanager
    async def feeding(
        self, inbox: Inbox, request: EngineRequest, rank: int | None
    ) -> AsyncIterator[None]:
        """Runs the request, whose steps go to the inbox. Leaving aborts it."""

        async def feed() -> None:
            try:
                await self._generate(inbox, request, rank)
            except Exception as error:
                inbox.fail(error if isinstance(error, TokenwayError) else self.translate(error))

        task = asyncio.create_task(feed())
        try:
            yield
        finally:
            task.cancel()

    async def wind_up(self, request: EngineRequest) -> bool:
        await self.llm.abort(request.id)
        return True

    async def _generate(self, inbox: Inbox, request: EngineRequest, rank: int | None) -> None:
        sampling, is_first = request.sampling, True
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
            lora_request=self.adapter(request.adapter),
            priority=request.priority,
            data_parallel_rank=rank,
            reasoning_ended=True,
        )
        async with aclosing(outputs):
            async for output in outputs:
                (choice,) = output.outputs
                ids, reason = list(choice.token_ids), choice.finish_reason
                if request.images and is_first and not ids and reason == "error":
                    raise self.images_missing(request, prompt)
                step = self._step(choice, sampling)
                if is_first:
                    self.prefills.end(id(request))
                    is_first, step.cached_tokens = False, output.num_cached_tokens
                    step.prompt_tokens = len(prompt["prompt_token_ids"])
                    if (count := sampling.prompt_logprobs) is not None and ids:
                        step.prompt_logprobs = await asyncio.to_thread(
                            _logprobs, request.prompt[1:], output.prompt_logprobs[1:], count
                        )
                if reason == "abort" and (step.weight_versions or step.routed_experts):
                    inbox.put(replace(step))  # What came before the abort is good.
                step.finish = check_finish(reason)
                inbox.put(step)

    def _step(self, choice: Any, sampling: Sampling) -> Step:
        """Releases differ in which reports they have."""
        step, config = Step(list(choice.token_ids)), self.llm.model_config
        if sampling.logprobs is not None:
            scores = _logprobs(step.token_ids, choice.logprobs or (), sampling.logprobs)
            step.logprobs, step.logprobs_mode = list(scores), getattr(config, "logprobs_mode", None)
        if spans := getattr(choice, "weight_versions", None):
            step.weight_versions = [WeightSpan(s.version, s.start, s.end) for s in spans]
        if mask := getattr(choice, "sampling_mask", None):
            step.sampling_masks = mask.token_ids
        if (experts := getattr(choice, "routed_experts", None)) is not None:
            step.routed_experts = [experts]
        return step

    def images_missing(self, request: EngineRequest, prompt: Any) -> Aborted:
        """vLLM takes an image for sent once it is expanded, even if that request is then refused.

        The engine ends the next request with that image at once, whereupon vLLM forgets the image.
        """
        _, work = self._expanded.get(request.group, (0, None))
        # Another choice may have had them expanded again already.
        if work and work.done() and work.result() is prompt:
            del self._expanded[request.group]
        return Aborted("The engine failed on this request's images.", outcome=GenerationFailed)

    async def with_images(self, request: EngineRequest) -> Any:
        """The prompt with its placeholders expanded, once for all the choices that have it."""
        length, work = self._expanded.get(request.group, (0, None))
        if work is None or length != len(request.prompt):
            work = asyncio.create_task(
                self._expand(request.prompt, request.images, request.cache_salt)
            )
            self._expanded[request.group] = (len(request.prompt), work)
        return await asyncio.shield(work)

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
        if "is paused" in str(error):
            return Paused(str(error))
        if isinstance(error, _FULL):
            return Overloaded(str(error))
        if isinstance(error, (_REFUSED, ValueError)):
            return refusal(str(error), getattr(error, "parameter", None))
        return GenerationFailed("The engine failed on this request.")


def _logprobs(ids: Sequence[int], rows: Any, count: int) -> PackedLogprobs:
    return PackedLogprobs(
        to_logprob(
            id, ((other, entry.logprob) for other, entry in row.items()), count, row[id].rank
        )
        for id, row in zip(ids, rows, strict=True)
    )
