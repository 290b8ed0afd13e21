"""Joins a model's format to an engine."""

import hashlib
import logging
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from tokenway.config.settings import PipelineSettings
from tokenway.core.conversation import Conversation
from tokenway.core.errors import InvalidRequest, Unavailable
from tokenway.core.events import Event, fold
from tokenway.core.sampling import Sampling
from tokenway.engines.base import Engine, EngineRequest, RequestGroup
from tokenway.engines.choose import create_engine
from tokenway.formats import report
from tokenway.formats.model_format import ModelFormat, prefill_of
from tokenway.formats.reader import Reader
from tokenway.parsers.constraint import Constraint, constraint_of
from tokenway.pipeline.checks import check_generation, check_task
from tokenway.pipeline.generation import Delta, Generation
from tokenway.pipeline.images import with_loaded_images
from tokenway.pipeline.job import Job
from tokenway.pipeline.prompts import Prompt, PromptBuilder, Window
from tokenway.pipeline.replay import Origin, Replay
from tokenway.pipeline.salt import cache_salt
from tokenway.pipeline.sizes import check_sizes
from tokenway.pipeline.task import Task
from tokenway.tokens.encoder import Ids

logger = logging.getLogger(__name__)


class Pipeline:
    """`prompts` and `job` only compute, so they may run on any thread."""

    def __init__(self, settings: PipelineSettings, model: ModelFormat, engine: Engine) -> None:
        self._isolates_owners = settings.isolates_keys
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
        check_sizes(task, prompts, constraint, self.settings)
        if problem := self.engine.problem():
            raise Unavailable(problem)
        job_id = secrets.token_hex(12)
        salt = cache_salt(owner if self._isolates_owners else "", task.cache_salt)
        shared = self._shared_sampling(task)
        stop_ids = frozenset(shared.stop_token_ids)
        group = _group(task, prompts, salt, constraint)
        generations: list[Generation] = []
        for prompt in prompts:
            sampling, images = self._within_context(shared, prompt), prompt.images
            affinity = task.cache_key.encode() if task.cache_key else prompt.affinity()
            for choice in range(task.n):
                index = len(generations)
                reader = Reader(
                    self.model,
                    prompt.conversation,
                    prompt.ids,
                    task.rules,
                    stop_ids,
                    sampling.min_tokens,
                )
                request = EngineRequest(
                    f"{job_id}-{index}",
                    prompt.ids,
                    _for_choice(sampling, choice),
                    images=images,
                    cache_salt=salt,
                    group=group,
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
                    _remember_when_done(self._replay, prompt.origin, prompt.ids, generation)
                generations.append(generation)
        if constraint:  # Here, off the event loop, and before anything has been sent.
            generations[0].grammar(constraint)
        adjusted = constraint.unenforced if constraint else []
        return Job([prompt.without_history() for prompt in prompts], generations, adjusted)

    def _constraint(self, task: Task, conversation: Conversation) -> Constraint | None:
        check_generation(task, conversation, self.model)
        if conversation.images and not self.engine.takes_images:
            raise InvalidRequest("This engine takes no images.", "messages")
        constraint = constraint_of(conversation, self.settings)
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

    def _shared_sampling(self, task: Task) -> Sampling:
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
        values.setdefault("max_tokens", model.files.generation_config.get("max_new_tokens"))
        return Sampling(**values)

    def _within_context(self, sampling: Sampling, prompt: Prompt) -> Sampling:
        limits = [sampling.max_tokens]
        # Only the engine knows how many tokens images take.
        if self.context_length and not (limits == [None] and prompt.images):
            limits.append(self.context_length - len(prompt.ids))
        most = min((n for n in limits if n is not None), default=None)
        if most is not None and sampling.min_tokens > most:
            raise InvalidRequest(
                f"min_tokens is more than the {most} tokens allowed.", "min_tokens"
            )
        return sampling if most == sampling.max_tokens else replace(sampling, max_tokens=most)


def _group(
    task: Task, prompts: Sequence[Prompt], salt: str | None, constraint: Constraint | None
) -> RequestGroup:
    ids = [prompt.ids for prompt in prompts]
    facts = (task.sampling, task.n, salt, constraint and constraint.size)
    images = [image.url for prompt in prompts for image in prompt.images]

    def describe() -> bytes:
        digest = hashlib.sha256(repr(facts).encode())
        for part in (*map(Ids.tobytes, ids), *map(str.encode, images)):
            digest.update(part)
        return digest.digest()

    return RequestGroup(describe)


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    if sampling.seed is None or not choice:
        return sampling
    return replace(sampling, seed=(sampling.seed + choice + 2**63) % 2**64 - 2**63)


def _remember_when_done(
    replay: Replay, origin: Origin, prompt: Ids, generation: Generation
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
            replay.remember(origin, prompt, reader.token_ids, answer, reader.has_thought)

    generation.on_delta = watch


@asynccontextmanager
async def open_pipeline(settings: PipelineSettings) -> AsyncIterator[Pipeline]:
    model = ModelFormat(settings)
    logger.info("model: %s", settings.model, extra={"fields": report.findings(model)})
    for warning in report.warnings(model):
        logger.warning(warning)
    engine = create_engine(settings, model)
    try:
        await engine.start()
        yield Pipeline(settings, model, engine)
    finally:
        await engine.close()
