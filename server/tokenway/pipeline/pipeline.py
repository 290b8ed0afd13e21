"""Joins a model's format to an engine."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tokenway.config.settings import PipelineSettings, RequestSettings, SamplingDefaults
from tokenway.config.text_files import read_text
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Json
from tokenway.core.errors import InvalidRequest, SetupError, Unavailable
from tokenway.core.sampling import Sampling
from tokenway.engines.base import Engine, EngineRequest, RequestGroup
from tokenway.formats.model_format import ModelFormat
from tokenway.formats.reader import Reader, half_written_answer
from tokenway.parsers.constraint import Constraint, constraint_of
from tokenway.pipeline.affinity import affinity_of
from tokenway.pipeline.checks import (
    check_allowed_ids,
    check_generation,
    check_limit,
    check_readable,
    check_task,
    without_conflicts,
)
from tokenway.pipeline.choice import Choice, with_later_seed
from tokenway.pipeline.documents import DocumentReader
from tokenway.pipeline.job import Job, check_sizes
from tokenway.pipeline.pooling import PoolingJob
from tokenway.pipeline.pooling_inputs import InputBuilder
from tokenway.pipeline.prompts import Prompt, PromptBuilder
from tokenway.pipeline.task import PoolingTask, Scope, Task
from tokenway.pipeline.transcript import Transcript
from tokenway.pipeline.truncation import Window
from tokenway.pipeline.value_checks import Demands
from tokenway.tokens.encoder import Ids
from tokenway.tokens.files import ModelFiles


class Pipeline:
    """Its methods only compute, so they may run on any thread."""

    def __init__(
        self, settings: PipelineSettings, model_format: ModelFormat, engine: Engine
    ) -> None:
        self.settings = settings
        self.model_format = model_format
        self.engine = engine
        self._name = settings.name
        self._defaults = sampling_defaults(model_format.files, settings)
        self.documents = DocumentReader(settings)
        self.builder = PromptBuilder(model_format)

    @property
    def context_length(self) -> int | None:
        lengths = (self.settings.max_model_len, self.engine.context_length)
        return min(filter(None, lengths), default=None)

    @property
    def sees_images(self) -> bool:
        return self.model_format.template.value.takes_images and self.engine.takes_images

    def prompts(
        self, task: Task, scope: Scope, adjustments: Adjustments, *, must_fit: bool = True
    ) -> list[Prompt]:
        check_task(task, self.model_format, self.settings)
        if isinstance(task.source, Conversation):
            check_readable(task.source, self.model_format, adjustments)
        task = without_conflicts(task, scope, adjustments)
        window = Window(
            self.context_length if must_fit else None,
            self._capped(task.sampling.get("max_tokens"), adjustments),
            task.truncation or self.settings.truncation,
            is_firm=self.settings.strict,
        )
        if task.max_tokens_is_ceiling:
            window = window.with_flexible_reply()
        return self.builder.build(task, window, scope, adjustments)

    def readers(self, task: Task, adjustments: Adjustments) -> Callable[[Prompt], Reader]:
        """What makes a reader for each output that is sampled for the task."""
        if isinstance(task.source, Conversation):
            check_generation(task, task.source, self.model_format, adjustments)
        stop_ids, min_tokens = self._stop_ids(task), task.sampling.get("min_tokens", 0)
        return lambda prompt: Reader(
            self.model_format,
            prompt.conversation,
            prompt.ids,
            task.rules,
            stop_ids,
            min_tokens,
            repairs=not self.settings.strict,
            wanted=task.answer_format,
        )

    def job(self, task: Task, scope: Scope, adjustments: Adjustments) -> Job:
        task = without_conflicts(task, scope, adjustments)
        reader_for = self.readers(task, adjustments)
        constraint = self._constraint(task, adjustments)
        prefill = half_written_answer(task.source) if isinstance(task.source, Conversation) else ""
        # The grammar of a schema or a call begins with the answer, so only the check holds there.
        enforced = None if prefill and not task.answer_format else constraint
        prompts = self.prompts(task, scope, adjustments)
        check_sizes(task, prompts, constraint, self.settings)
        self._check_engine()
        job_id = secrets.token_hex(12)
        salt = cache_salt(scope, task.cache_salt)
        shared = self._shared_sampling(task, adjustments)
        for field, how in self.engine.shortfalls(shared, has_grammar=bool(enforced)).items():
            if task.sampling.get(field) is not None:
                adjustments.add(field, how)
        if scope.is_recorded and shared.logprobs is None:
            shared = replace(shared, logprobs=0)
        group = _group(task, prompts, (self._name, salt, constraint and constraint.size))
        choices: list[Choice] = []
        for prompt in prompts:
            sampling, images = self._within_context(shared, prompt, adjustments), prompt.images
            if "max_tokens" in task.sampling and sampling.max_tokens != shared.max_tokens:
                adjustments.add("max_tokens", "The context has no room for `max_tokens`.")
            _check_experts_start(sampling, prompt)
            if scope.is_recorded:
                sampling = _with_new_experts(sampling, prompt, task)
            affinity = affinity_of(prompt, task.cache_key)
            for number in range(task.n):
                index, reader = len(choices), reader_for(prompt)
                request = EngineRequest(
                    f"{job_id}-{index}",
                    prompt.ids,
                    with_later_seed(sampling, number),
                    images=images,
                    cache_salt=salt,
                    group=group,
                    priority=task.priority,
                    affinity=affinity,
                    is_watched=task.is_streamed
                    or task.thinking_budget is not None
                    or reader.may_end_early,
                    adapter=scope.adapter,
                )
                choice = Choice(index, self.engine, request, task, reader, enforced)
                choice.most_held_bytes = self.settings.max_reply_bytes // (task.n * len(prompts))
                choices.append(choice)
        if enforced:  # Here, off the event loop, and before anything has been sent.
            choices[0].grammar(enforced)
        shown = [prompt.without_history() for prompt in prompts]
        demands = Demands(constraint, adjustments, prefill) if constraint else None
        job = Job(shown, choices, group, task.echoed_text, demands)
        if scope.memory or scope.is_recorded:
            replay, is_asked = self.builder.replay, task.sampling.get("logprobs") is not None
            job.transcripts = [
                Transcript(choice, shown[index // task.n], replay, shows_logprobs=is_asked)
                for index, choice in enumerate(choices)
            ]
        return job

    def pooling_job(self, task: PoolingTask, scope: Scope, adjustments: Adjustments) -> PoolingJob:
        check_limit(len(task.inputs), self.settings, "max_inputs", task.field)
        truncation = task.truncation or self.settings.truncation
        inputs = self._input_builder.build(task, self.context_length, adjustments, truncation)
        size = 7 * sum(len(input.ids) for input in inputs)
        check_limit(size, self.settings, "max_request_bytes", task.field)
        self._check_engine()
        return PoolingJob(
            self.engine, task, inputs, cache_salt(scope, task.cache_salt), scope.adapter
        )

    @cached_property
    def _input_builder(self) -> InputBuilder:
        return InputBuilder(self.model_format, pairs_as_text=self.engine.takes_pairs_as_text)

    def _check_engine(self) -> None:
        if problem := self.engine.problem():
            raise Unavailable(problem)

    def _constraint(self, task: Task, adjustments: Adjustments) -> Constraint | None:
        conversation = task.source if isinstance(task.source, Conversation) else None
        wanted, vocabulary = task.answer_format, self.model_format.vocabulary
        constraint = constraint_of(conversation, self.settings, wanted, vocabulary)
        for tool in constraint.tools if constraint else ():
            for field, cause in tool.skipped.items():
                adjustments.add(field, cause)
        return constraint

    def _capped(self, max_tokens: int | None, adjustments: Adjustments) -> int | None:
        most = self.settings.override_generation_config.max_new_tokens
        if most and max_tokens and max_tokens > most:
            adjustments.add("max_tokens", f"A reply of this model has at most {most} tokens.")
            return most
        return max_tokens

    def _stop_ids(self, task: Task) -> frozenset[int]:
        vocabulary = self.model_format.vocabulary
        # Special tokens leave no text to match, so a stop string that spells one stops on its id.
        named = vocabulary.special_ids.intersection(map(vocabulary.controls.get, task.rules.stop))
        asked = named.union(task.sampling.get("stop_token_ids", ()))
        if task.sampling.get("ignore_eos"):
            return asked
        return asked | self.model_format.stop_ids if asked else self.model_format.stop_ids

    def _shared_sampling(self, task: Task, adjustments: Adjustments) -> Sampling:
        values = {**self._defaults, **task.sampling}
        values["stop_token_ids"] = tuple(sorted(self._stop_ids(task)))
        values["top_k"] = max(0, values.get("top_k", 0))
        values["max_tokens"] = self._capped(values["max_tokens"], adjustments)
        sampling = Sampling(**values)
        check_allowed_ids(sampling, self.model_format)
        return sampling

    def _within_context(
        self, sampling: Sampling, prompt: Prompt, adjustments: Adjustments
    ) -> Sampling:
        limits = [sampling.max_tokens]
        # Only the engine knows how many tokens images take.
        if self.context_length and not (limits == [None] and prompt.images):
            limits.append(self.context_length - len(prompt.ids))
        most = min((n for n in limits if n is not None), default=None)
        if most is not None and sampling.min_tokens > most:
            adjustments.add("min_tokens", f"`min_tokens` is more than the {most} tokens allowed.")
            sampling = replace(sampling, min_tokens=most)
        return sampling if most == sampling.max_tokens else replace(sampling, max_tokens=most)


def _check_experts_start(sampling: Sampling, prompt: Prompt) -> None:
    """Only the engine knows how long a prompt with images is."""
    if not prompt.images and (sampling.routed_experts_prompt_start or 0) > len(prompt.ids):
        raise InvalidRequest(
            f"`routed_experts_prompt_start` is beyond the prompt's {len(prompt.ids)} tokens.",
            "routed_experts_prompt_start",
        )


def _with_new_experts(sampling: Sampling, prompt: Prompt, task: Task) -> Sampling:
    """A session needs the experts of every position that it has not seen, and of no other."""
    link = prompt.origin.link if prompt.origin and task.append_only else None
    start, asked = link.length - 1 if link else 0, sampling.routed_experts_prompt_start
    start = start if asked is None else min(start, asked)
    return replace(sampling, routed_experts_prompt_start=start or None)


def _group(task: Task, prompts: Sequence[Prompt], circumstances: object) -> RequestGroup:
    ids = [prompt.ids for prompt in prompts]
    facts = (task.sampling, task.n, circumstances)
    images = [image.url for prompt in prompts for image in prompt.images]

    def describe() -> bytes:
        digest = hashlib.sha256(repr(facts).encode())
        for part in (*map(Ids.tobytes, ids), *map(str.encode, images)):
            digest.update(part)
        return digest.digest()

    return RequestGroup(describe)


_ALLOWED_BY_VLLM = re.compile(r"[^@/\\\0]{1,128}")


def cache_salt(scope: Scope, own: str | None) -> str | None:
    """It depends on nothing but the key and the request, so every gateway finds the same."""
    owner = "" if scope.shares_prefix_cache else scope.owner
    if not (owner or scope.adapter) and (own is None or _ALLOWED_BY_VLLM.fullmatch(own)):
        return own
    parts = ["cache salt", owner, own, *filter(None, [scope.adapter])]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def sampling_defaults(files: ModelFiles, settings: RequestSettings) -> dict[str, Any]:
    """As fields of `Sampling`."""
    config = _generation_config(files, settings.generation_config)
    try:
        own = SamplingDefaults(
            **{n: config[n] for n in SamplingDefaults.model_fields if n in config}
        )
    except ValidationError as error:
        fault = error.errors()[0]
        raise SetupError(f"generation_config.json: `{fault['loc'][0]}`: {fault['msg']}.") from None
    override = settings.override_generation_config
    values = own.model_dump(exclude_none=True) | override.model_dump(exclude_none=True)
    if values.pop("do_sample", None) is False and override.temperature is None:
        values["temperature"] = 0.0
    if "top_k" in values:
        values["top_k"] = int(values["top_k"])
    values["max_tokens"] = values.pop("max_new_tokens", None)
    return values


def _generation_config(files: ModelFiles, source: str) -> Json:
    if source in ("auto", "vllm"):
        return files.generation_config if source == "auto" else {}
    path = Path(source, "generation_config.json")
    try:
        return dict(json.loads(read_text(path)))
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"--generation-config: cannot read {path}: {error}") from None
