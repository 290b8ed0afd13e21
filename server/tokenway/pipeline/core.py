"""Joins a model's format to an engine."""

import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from tokenway.conversation import Conversation
from tokenway.engines.base import Engine, EngineRequest
from tokenway.engines.choose import create_engine
from tokenway.errors import InvalidRequest, Unavailable
from tokenway.events import Event, fold
from tokenway.formats import report
from tokenway.formats.model import Model, prefill_of
from tokenway.formats.reader import Reader
from tokenway.parsers.constraint import Constraint, constraint_of
from tokenway.pipeline.checks import check_generation, check_task
from tokenway.pipeline.generation import Delta, Generation
from tokenway.pipeline.images import with_loaded_images
from tokenway.pipeline.job import Job
from tokenway.pipeline.prompts import Prompt, PromptBuilder, Window
from tokenway.pipeline.replay import Origin, Replay
from tokenway.pipeline.task import Task
from tokenway.sampling import Sampling
from tokenway.settings import PipelineSettings

logger = logging.getLogger(__name__)


class Pipeline:
    """`prompts` and `job` only compute, so they may run on any thread."""

    def __init__(self, settings: PipelineSettings, model: Model, engine: Engine) -> None:
        self.settings = settings
        self.model = model
        self.engine = engine
        self._defaults = model.sampling_defaults()
        self._replay = (
            Replay(model, settings.replay_bytes, settings.replay_ttl) if settings.replay else None
        )
        self._builder = PromptBuilder(model, self._replay)

    @property
    def context_length(self) -> int | None:
        lengths = (self.settings.max_model_len, self.engine.context_length)
        return min(filter(None, lengths), default=None)

    async def load_images(self, task: Task) -> Task:
        if not isinstance(task.source, Conversation) or not task.source.images:
            return task
        if not self.model.template.value.takes_images:
            raise InvalidRequest("This model takes no images.", "messages")
        return replace(task, source=await with_loaded_images(task.source, task.n, self.settings))

    def prompts(self, task: Task, owner: str = "", *, must_fit: bool = True) -> list[Prompt]:
        """`owner` keeps one API key's remembered turns from another's."""
        check_task(task, self.model, self.settings)
        window = Window(
            self.context_length if must_fit else None,
            task.sampling.get("max_tokens"),
            task.truncation or self.settings.truncation,
        )
        if task.max_tokens_is_ceiling:
            window = window.with_flexible_reply()
        return self._builder.build(task, window, owner)

    def job(self, task: Task, owner: str, arrival: float) -> Job:
        constraint = (
            self._constraint(task, task.source) if isinstance(task.source, Conversation) else None
        )
        prompts = self.prompts(task, owner)
        if problem := self.engine.problem():
            raise Unavailable(problem)
        job_id = secrets.token_hex(12)
        generations: list[Generation] = []
        for prompt in prompts:
            sampling = self._sampling(task, prompt)
            affinity = task.cache_key.encode() if task.cache_key else prompt.affinity()
            for choice in range(task.n):
                index = len(generations)
                reader = Reader(
                    self.model,
                    prompt.conversation,
                    prompt.ids,
                    task.rules,
                    frozenset(sampling.stop_token_ids),
                    sampling.min_tokens,
                )
                request = EngineRequest(
                    f"{job_id}-{index}",
                    prompt.ids,
                    _for_choice(sampling, choice),
                    images=prompt.conversation.images if prompt.conversation else (),
                    cache_salt=task.cache_salt,
                    priority=task.priority,
                    affinity=affinity,
                    is_watched=task.is_streamed
                    or task.thinking_budget is not None
                    or reader.may_end_early,
                )
                generation = Generation(
                    index, self.engine, request, task, reader, constraint, arrival
                )
                if self._replay and prompt.origin and not reader.parser.start.prefill:
                    _remember_when_done(self._replay, prompt.origin, prompt, generation)
                generations.append(generation)
        return Job(prompts, generations)

    def _constraint(self, task: Task, conversation: Conversation) -> Constraint | None:
        check_generation(task, conversation, self.model)
        if conversation.images and not self.engine.takes_images:
            raise InvalidRequest("This engine takes no images.", "messages")
        constraint = constraint_of(conversation)
        if (
            constraint
            and prefill_of(conversation) == "content"
            and conversation.messages[-1].text()
        ):
            raise InvalidRequest(
                "A schema or a forced call cannot be enforced on an answer that is half written.",
                "continue_final_message",
            )
        return constraint

    def _sampling(self, task: Task, prompt: Prompt) -> Sampling:
        values = {**self._defaults, **task.sampling}
        model = self.model
        # Special tokens leave no text to match, so a stop string that spells one stops on its id.
        named = (model.vocabulary.controls.get(stop) for stop in task.rules.stop)
        stop_ids = {
            *values.get("stop_token_ids", ()),
            *model.vocabulary.special_ids.intersection(named),
        }
        values["stop_token_ids"] = tuple(
            sorted(stop_ids if values.get("ignore_eos") else stop_ids | model.stop_ids)
        )
        values["top_k"] = max(0, values.get("top_k", 0))

        limits = [values.get("max_tokens", model.files.generation_config.get("max_new_tokens"))]
        has_images = prompt.conversation and prompt.conversation.images
        # Only the engine knows how many tokens images take.
        if self.context_length and not (has_images and limits == [None]):
            limits.append(self.context_length - len(prompt.ids))
        values["max_tokens"] = most = min((n for n in limits if n is not None), default=None)
        if most is not None and values.get("min_tokens", 0) > most:
            raise InvalidRequest(
                f"min_tokens is more than the {most} tokens allowed.", "min_tokens"
            )
        return Sampling(**values)


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    if sampling.seed is None or not choice:
        return sampling
    return replace(sampling, seed=(sampling.seed + choice + 2**63) % 2**64 - 2**63)


def _remember_when_done(
    replay: Replay, origin: Origin, prompt: Prompt, generation: Generation
) -> None:
    events: list[Event] = []
    reader = generation.reader

    def watch(delta: Delta) -> None:
        events.extend(delta.events)
        if not (finish := delta.finish):
            return
        answer = fold(events)
        # In these cases the ids hold more than the client got, or stop in the middle of markup.
        is_ragged = finish.reason == "length" and (answer.tool_calls or not answer.content)
        if not (reader.out.closed or finish.matched is not None or is_ragged):
            replay.remember(origin, prompt.ids, reader.token_ids, answer, reader.has_thought)

    generation.on_delta = watch


@asynccontextmanager
async def open_pipeline(settings: PipelineSettings) -> AsyncIterator[Pipeline]:
    model = Model(settings)
    logger.info("model: %s", settings.model, extra={"fields": report.findings(model)})
    for warning in report.warnings(model):
        logger.warning(warning)
    engine = create_engine(settings, model)
    await engine.start()
    try:
        yield Pipeline(settings, model, engine)
    finally:
        await engine.close()
