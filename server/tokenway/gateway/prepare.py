"""The first half of a request's way, from its JSON to its prompt. `answer.py` has the second.

The server, batch files, `render` and the Python API all call `prepare`. The last two have no
store, so nothing here imports one.
"""

import asyncio
import re
import time
import typing
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Json
from tokenway.core.errors import InvalidRequest
from tokenway.core.threads import compute
from tokenway.gateway.callers import Caller
from tokenway.gateway.catalogue import Catalogue, ServedModel
from tokenway.pipeline.checks import check_scoring
from tokenway.pipeline.fitting import fit
from tokenway.pipeline.job import Job
from tokenway.pipeline.pooling import PoolingJob
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.samples import SentTurn
from tokenway.pipeline.summaries import Summariser
from tokenway.pipeline.task import PoolingTask, Scope, Task
from tokenway.pipeline.transcript import Recorder
from tokenway.protocols.decoding import note_mended, validate
from tokenway.protocols.endpoints import AnyWriter, Protocol
from tokenway.protocols.field_groups import TranslatedBody
from tokenway.protocols.fields import (
    Body,
    GenerationBody,
    as_sent,
    with_common_names,
    without_wrapper,
)
from tokenway.protocols.responses.request import ResponsesBody
from tokenway.protocols.thinking import with_defaults, with_known_effort

if typing.TYPE_CHECKING:
    from tokenway.pipeline.image_checks import Fetch

_DOCUMENT_THREADS = ThreadPoolExecutor(4, thread_name_prefix="documents")
"""Each may wait for a process that reads a PDF."""


async def prepare(
    host: "Host", protocol: Protocol, channel: "Channel", *, generates: bool = False
) -> "Prepared":
    async with channel.turn():
        valid = await compute(partial(_validate, host.catalogue, protocol, channel))
        if isinstance(valid.body, ResponsesBody) and valid.body.needs_recall:
            await host.recall(valid.body, channel.caller)
        request = await compute(partial(_convert, valid))
        del valid
    if request.has_attachments:
        request = await host.load_attachments(request)
    return await host.add_history(request, generates=generates)


def prepare_now(catalogue: Catalogue, protocol: Protocol, raw: Any) -> "Prepared":
    """For code that is not asynchronous. With a plain host and no workload, no step ever waits."""
    steps = prepare(Host(catalogue), protocol, Channel(raw))
    try:
        steps.send(None)
    except StopIteration as end:
        return cast(Prepared, end.value)
    raise RuntimeError("A step has waited, though there is no event loop.")


class Channel:
    """By which one request came. This plain one is a call."""

    def __init__(self, json: Any) -> None:
        self._json = json
        self.caller = Caller()
        self.arrival = time.monotonic()
        self.notes: Json = {}
        """For the log line and the reply's headers."""

    def read(self) -> Any:
        """The request's JSON. Only once: it is let go, since a request may then run for long."""
        json, self._json = self._json, None
        return json

    def turn(self) -> AbstractAsyncContextManager[object]:
        """Few large requests have one at a time, so that those which wait stay unparsed."""
        return nullcontext()


class Host:
    """The steps that need the outside world. This plain one has no store and fetches nothing."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue

    async def recall(self, body: ResponsesBody, caller: Caller) -> None:
        """Puts the stored responses that the body refers to into it."""
        raise InvalidRequest("Only a server has stored responses.")

    async def load_attachments(self, request: "Prepared") -> "Prepared":
        with ThreadPoolExecutor(1) as thread:  # This thread may run an event loop already.
            return thread.submit(asyncio.run, with_attachments(request)).result()

    async def add_history(self, request: "Prepared", *, generates: bool) -> "Prepared":
        """Gives it a recorder, if its turns are replayed or recorded."""
        return request


@dataclass(frozen=True, slots=True)
class Validated:
    """A request that is valid, and whose model is known."""

    protocol: Protocol
    body: Body
    sent: Any
    """The body's JSON, until it is recorded or known not to be."""
    channel: Channel
    served: ServedModel
    adjustments: Adjustments

    @property
    def caller(self) -> Caller:
        return self.channel.caller

    @contextmanager
    def in_own_words(self) -> Iterator[None]:
        """The pipeline names fields, and counts messages, as chat completions does."""
        try:
            yield
        except InvalidRequest as error:
            lead = re.match(r"messages\[\d+\]: ", error.message)
            if lead and isinstance(self.body, TranslatedBody):
                error.param, error.message = "messages", error.message[lead.end() :]
            self.adjustments.respelled(error)
            raise


@dataclass(frozen=True, slots=True)
class Prepared(Validated):
    """One that has been converted to a task, which is the same for every protocol."""

    task: Task | PoolingTask
    recorder: Recorder = field(default_factory=Recorder)

    @property
    def conversation(self) -> Conversation | None:
        source = self.task.source if isinstance(self.task, Task) else None
        return source if isinstance(source, Conversation) else None

    @property
    def has_attachments(self) -> bool:
        conversation = self.conversation
        return bool(conversation and (conversation.images or conversation.documents))

    @property
    def is_slow(self) -> bool:
        """Whether its prompt can take long to make, even from a small body."""
        return self.has_attachments or not self.task.is_light

    def sent_turns(self) -> list[SentTurn]:
        """Those that could be replayed. Their keys hold once the attachments are loaded."""
        if self.conversation is None:
            return []
        task, builder = cast(Task, self.task), self.served.pipeline.builder
        return builder.history(task, self.conversation, self._scope()).turns

    def prompt(self, *, must_fit: bool = True) -> Prompt:
        return self.prompts(must_fit=must_fit)[0]

    def prompts(self, *, must_fit: bool = True) -> list[Prompt]:
        """What the engine would get, for a protocol that generates."""
        task, pipeline = cast(Task, self.task), self.served.pipeline
        with self.in_own_words():
            if task.is_summary:
                return Summariser(pipeline, task, self._scope(), self.adjustments).prompts()
            return pipeline.prompts(task, self._scope(), self.adjustments, must_fit=must_fit)

    def writer(self) -> AnyWriter:
        """With its job, which has the prompts and is ready to run."""
        task, pipeline = self.task, self.served.pipeline
        job: Job | PoolingJob
        with self.in_own_words():
            if isinstance(task, PoolingTask):
                job = pipeline.pooling_job(task, self._scope(), self.adjustments)
            elif task.is_summary:
                job = Summariser(pipeline, task, self._scope(), self.adjustments).job()
            else:
                job = pipeline.job(task, self._scope(), self.adjustments)
        self.body.forget_input()
        context = self.served.reply_context(replays=bool(self.recorder.memory))
        return self.protocol.writer(self.body, job, context)

    def _scope(self) -> Scope:
        caller, is_recorded = self.caller, bool(self.recorder.session_id)
        return Scope(
            caller.key.digest,
            caller.shares_prefix_cache,
            self.served.adapter,
            self.recorder.memory,
            # A session has one key and any models, and the turns of --replay have one model.
            self.served.name if is_recorded else caller.key.digest,
            is_recorded,
        )


def _validate(catalogue: Catalogue, protocol: Protocol, channel: Channel) -> Validated:
    raw = unwrapped = fields = channel.read()
    if issubclass(protocol.schema, GenerationBody) and isinstance(raw, dict):
        fields = with_common_names(unwrapped := without_wrapper(raw))
    body = validate(protocol.schema, fields, catalogue.limits, catalogue.seen_items)
    served = catalogue.find(body.model, channel.caller, protocol.purposes)
    channel.notes["model"] = served.name  # At once, so that a refusal has it too.
    adjustments = Adjustments(strict=served.pipeline.settings.strict)
    note_mended(raw, protocol.schema, adjustments)
    body.note_left_out(fields, adjustments)
    adjustments.spellings = as_sent(body.spellings, unwrapped)
    if isinstance(body, GenerationBody):
        model_format = served.pipeline.model_format
        # An engine has logprobs for the network's outputs, which need not be the tokenizer's.
        size = model_format.files.setting("vocab_size") or model_format.vocabulary_size
        body.settle_alternatives(served.pipeline.settings.most_logprobs, size)
    return Validated(protocol, body, raw, channel, served, adjustments)


def _convert(valid: Validated) -> Prepared:
    served, adjustments = valid.served, valid.adjustments
    model_format, defaults = served.pipeline.model_format, served.template_defaults
    with valid.in_own_words():
        task = valid.protocol.to_task(valid.body, model_format, adjustments)
        if isinstance(task, Task) and isinstance(task.source, Conversation):
            source = fit(task.source, adjustments, sees=served.pipeline.sees_images)
            source = with_known_effort(source, model_format, adjustments)
            source = with_defaults(source, defaults, model_format) if defaults else source
            if source.tools and (level := served.pipeline.settings.tool_strict_level) != "auto":
                source = replace(source, tool_strict_level=level)
            check_scoring(task, source)
            task = task if source is task.source else replace(task, source=source)
    return Prepared(
        valid.protocol, valid.body, valid.sent, valid.channel, served, adjustments, task
    )


async def with_attachments(request: Prepared, fetch: "Fetch | None" = None) -> Prepared:
    """Documents become text, and images are checked. Without `fetch`, an address stays one."""
    task, source = cast(Task, request.task), cast(Conversation, request.conversation)
    pipeline, adjustments = request.served.pipeline, request.adjustments
    if source.documents:
        read = partial(pipeline.documents.inline, source, adjustments)
        source = await asyncio.get_running_loop().run_in_executor(_DOCUMENT_THREADS, read)
        task = replace(task, source=source)
    if source.images:
        from tokenway.pipeline.image_checks import check_images  # Pillow loads slowly.

        task = await check_images(task, pipeline.settings, adjustments, fetch)
    return replace(request, task=task)
