"""The one way in, for the server, batch files, `render` and the Python API."""

import asyncio
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Document, Image, Json
from tokenway.core.errors import InvalidRequest
from tokenway.gateway.callers import Caller
from tokenway.gateway.catalogue import Catalogue, ServedModel
from tokenway.gateway.keeping import Keeper
from tokenway.pipeline.checks import check_scoring
from tokenway.pipeline.fitting import fit
from tokenway.pipeline.pace import Timings
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.samples import SentTurn
from tokenway.pipeline.task import PoolingTask, Scope, Task
from tokenway.protocols.decoding import note_mended, validate
from tokenway.protocols.endpoints import AnyWriter, Protocol
from tokenway.protocols.fields import GenerationBody
from tokenway.protocols.responses.request import ResponsesBody
from tokenway.protocols.spellings import as_sent, with_common_names, without_wrapper
from tokenway.protocols.thinking import with_defaults, with_known_effort
from tokenway.protocols.translated import TranslatedBody


@dataclass(slots=True)
class Prepared:
    """A request that is valid, and whose model is known."""

    protocol: Protocol
    body: Any
    caller: Caller
    served: ServedModel
    adjustments: Adjustments
    task: Task | PoolingTask = field(init=False)
    sent: Any = None
    """The body's JSON, while it may have to be recorded."""
    keeper: Keeper | None = None
    """If it is replayed or recorded."""

    @property
    def conversation(self) -> Conversation | None:
        source = self.task.source if isinstance(self.task, Task) else None
        return source if isinstance(source, Conversation) else None

    @property
    def needs_recall(self) -> bool:
        """If so, a part of its history is in the store, and it has no task until that is read."""
        return isinstance(self.body, ResponsesBody) and self.body.needs_recall

    @property
    def images(self) -> list[Image]:
        return self.conversation.images if self.conversation else []

    @property
    def documents(self) -> list[Document]:
        return self.conversation.documents if self.conversation else []

    def sent_turns(self) -> list[SentTurn]:
        """Those that could be replayed. Their keys hold once the attachments are loaded."""
        if self.conversation is None:
            return []
        task, builder = cast(Task, self.task), self.served.pipeline.builder
        return builder.history(task, self.conversation, self._scope()).turns

    def read_documents(self) -> None:
        """This can take seconds. A server calls it on a thread that nothing else waits for."""
        if self.documents:
            task, reader = cast(Task, self.task), self.served.pipeline.documents
            source = reader.inline(cast(Conversation, task.source), self.adjustments)
            self.task = replace(task, source=source)

    def check_images(self) -> None:
        """For a caller without a server, which gets the same notes and refusals but no fetch."""
        if self.images:
            from tokenway.pipeline.image_checks import check_images  # Pillow loads slowly.

            task, settings = cast(Task, self.task), self.served.pipeline.settings
            work = check_images(task, settings, self.adjustments)
            with ThreadPoolExecutor(1) as thread:  # This thread may run an event loop already.
                self.task = thread.submit(asyncio.run, work).result()

    def prompt(self, *, must_fit: bool = True) -> Prompt:
        return self.prompts(must_fit=must_fit)[0]

    def prompts(self, *, must_fit: bool = True) -> list[Prompt]:
        """What the engine would get, for a protocol that generates."""
        self.read_documents()
        task, pipeline = cast(Task, self.task), self.served.pipeline
        with self.in_own_words():
            return pipeline.prompts(task, self._scope(), self.adjustments, must_fit=must_fit)

    def writer(self, timings: Timings) -> AnyWriter:
        """With its job, which is ready to run."""
        task, pipeline = self.task, self.served.pipeline
        with self.in_own_words():
            job = (
                pipeline.job(task, self._scope(), self.adjustments, timings)
                if isinstance(task, Task)
                else pipeline.pooling_job(task, self._scope(), self.adjustments)
            )
        self.body.forget_input()
        context = self.served.reply_context(replays=bool(self.keeper and self.keeper.memory))
        return self.protocol.writer(self.body, job, context)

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

    def _scope(self) -> Scope:
        caller, keeper = self.caller, self.keeper
        is_recorded = bool(keeper and keeper.is_recording)
        return Scope(
            caller.key.digest,
            caller.shares_prefix_cache,
            self.served.adapter,
            keeper.memory if keeper else None,
            # A session has one key and any models, and the turns of --replay have one model.
            self.served.name if is_recorded else caller.key.digest,
            is_recorded,
        )


def prepare(
    catalogue: Catalogue, protocol: Protocol, raw: Any, caller: Caller, notes: Json | None = None
) -> Prepared:
    """`notes` gets the model's name as soon as that is known, so that a refusal has it too."""
    sent = fields = raw
    if issubclass(protocol.schema, GenerationBody) and isinstance(raw, dict):
        fields = with_common_names(sent := without_wrapper(raw))
    body = validate(protocol.schema, fields, catalogue.limits, catalogue.seen_items)
    served = catalogue.find(body.model, caller, protocol.purposes)
    if notes is not None:
        notes["model"] = served.name
    adjustments = Adjustments(strict=served.pipeline.settings.strict)
    note_mended(raw, protocol.schema, adjustments)
    body.note_left_out(fields, adjustments)
    adjustments.spellings = as_sent(body.spellings, sent)
    if isinstance(body, GenerationBody):
        model = served.pipeline.model
        # An engine has logprobs for the network's outputs, which need not be the tokenizer's.
        size = model.files.setting("vocab_size") or model.vocabulary_size
        body.settle_alternatives(served.pipeline.settings.most_logprobs, size)
    request = Prepared(protocol, body, caller, served, adjustments)
    if not request.needs_recall:
        convert(request)
    return request


def convert(request: Prepared) -> None:
    served, adjustments = request.served, request.adjustments
    model, defaults = served.pipeline.model, served.template_defaults
    with request.in_own_words():
        task = request.protocol.to_task(request.body, model, adjustments)
        if isinstance(task, Task) and isinstance(task.source, Conversation):
            source = fit(task.source, adjustments, sees=served.pipeline.sees_images)
            source = with_known_effort(source, model, adjustments)
            source = with_defaults(source, defaults, model) if defaults else source
            if source.tools and (level := served.pipeline.settings.tool_strict_level) != "auto":
                source = replace(source, tool_strict_level=level)
            check_scoring(task, source)
            task = task if source is task.source else replace(task, source=source)
    request.task = task
