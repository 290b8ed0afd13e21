"""The one way in, for the server, batch files, `render` and the Python API."""

from dataclasses import dataclass, field, replace
from typing import Any, cast

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Document, Image, Json
from tokenway.gateway.callers import Caller
from tokenway.gateway.catalogue import Catalogue, ServedModel
from tokenway.gateway.keeping import Keeper
from tokenway.pipeline.fitting import fit
from tokenway.pipeline.pace import Timings
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.samples import SentTurn
from tokenway.pipeline.task import PoolingTask, Scope, Task
from tokenway.protocols.decoding import note_mended, validate
from tokenway.protocols.endpoints import AnyWriter, Protocol
from tokenway.protocols.responses.request import ResponsesBody
from tokenway.protocols.thinking import with_defaults, with_known_effort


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

    def prompt(self, *, must_fit: bool = True) -> Prompt:
        return self.prompts(must_fit=must_fit)[0]

    def prompts(self, *, must_fit: bool = True) -> list[Prompt]:
        """What the engine would get, for a protocol that generates."""
        self.read_documents()
        task, pipeline = cast(Task, self.task), self.served.pipeline
        return pipeline.prompts(task, self._scope(), self.adjustments, must_fit=must_fit)

    def writer(self, timings: Timings) -> AnyWriter:
        """With its job, which is ready to run."""
        task, pipeline = self.task, self.served.pipeline
        job = (
            pipeline.job(task, self._scope(), self.adjustments, timings)
            if isinstance(task, Task)
            else pipeline.pooling_job(task, self._scope(), self.adjustments)
        )
        self.body.forget_input()
        context = self.served.reply_context(replays=bool(self.keeper and self.keeper.memory))
        return self.protocol.writer(self.body, job, context)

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
    body = validate(protocol.schema, raw, catalogue.limits, catalogue.seen_items)
    served = catalogue.find(body.model, caller, protocol.purposes)
    if notes is not None:
        notes["model"] = served.name
    adjustments = Adjustments(strict=served.pipeline.settings.strict)
    note_mended(raw, protocol.schema, adjustments)
    body.note_left_out(raw, adjustments)
    request = Prepared(protocol, body, caller, served, adjustments)
    if not request.needs_recall:
        convert(request)
    return request


def convert(request: Prepared) -> None:
    served, adjustments = request.served, request.adjustments
    task = request.protocol.to_task(request.body, served.pipeline.model, adjustments)
    if isinstance(task, Task) and isinstance(task.source, Conversation):
        defaults = served.template_defaults
        source = with_defaults(task.source, defaults) if defaults else task.source
        source = fit(source, adjustments, sees=served.pipeline.sees_images)
        source = with_known_effort(source, served.pipeline.model, adjustments)
        if source.tools and (level := served.pipeline.settings.tool_strict_level) != "auto":
            source = replace(source, tool_strict_level=level)
        task = task if source is task.source else replace(task, source=source)
    request.task = task
