"""A request's whole way, from its JSON to the end of its reply. Start reading at `answer`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from tokenway.core.errors import InvalidRequest
from tokenway.core.threads import compute
from tokenway.gateway.gateway import Gateway
from tokenway.gateway.meter import Meter, note_adjustments
from tokenway.gateway.prepare import Channel, Prepared, prepare
from tokenway.gateway.quotas import Admission
from tokenway.gateway.stored_responses import PendingResponse, pending_response
from tokenway.pipeline.job import Job
from tokenway.pipeline.pooling import PoolingJob
from tokenway.pipeline.task import Task
from tokenway.pipeline.transcript import Recorder
from tokenway.protocols.endpoints import AnyWriter, Protocol
from tokenway.protocols.responses.writer import ResponsesWriter


async def answer(gateway: Gateway, protocol: Protocol, channel: "ReplyChannel") -> None:
    """Whatever is to be kept is kept before the reply ends: the next request may go elsewhere."""
    # Validate, recall, convert, load the attachments, and find the history.
    request = await prepare(gateway, protocol, channel, generates=True)
    pending = await pending_response(request, gateway.responses if channel.can_ask_again else None)

    # Make the prompt, and a job that has it.
    writer = await compute(request.writer, is_slow=request.is_slow)
    job, recorder = writer.job, request.recorder
    job.group.is_patient = channel.is_patient
    meter = Meter(gateway.ledger, request, job)
    note_adjustments(request)
    if recorder.session_id:
        channel.notes["session"] = recorder.session_id
    if pending:
        pending.start(cast(ResponsesWriter, writer))
    channel.hold(_held_bytes(request, pending))
    del request  # It has the whole conversation, and the reply may take minutes.

    # Admit, generate, record, count and store.
    if admission := await meter.admit():
        channel.note_admitted(admission)
    try:
        unsent = job.transcripts_of(await channel.generate(writer, recorder))
        if unsent:
            await recorder.record(unsent)
        await meter.count(job.cost())
        is_changed = pending is not None and not await pending.store()
        on_sent = partial(recorder.note_delivered, unsent)
        await channel.finish(writer, on_sent, is_changed=is_changed)
    except BaseException as error:
        counted = meter.count(job.cost() if _is_charged(job, channel, error) else None)
        if isinstance(error, Exception):
            await counted  # A retry may come at once, and to another worker.
        raise
    finally:
        # A request that the engine refused leaves no trace, however often it is sent again.
        if channel.has_left or job.has_started:
            recorder.record_aborted(job.transcripts)


def _is_charged(job: Job | PoolingJob, channel: "ReplyChannel", error: BaseException) -> bool:
    """Not if the engine refused it, or the server failed before the client got any output."""
    is_served = channel.has_sent_output or isinstance(error, InvalidRequest)
    return channel.has_left or (job.has_started and is_served)


def _held_bytes(request: Prepared, pending: PendingResponse | None) -> int | None:
    """Images are kept for a failover, and an input for a ranking, a summary or the store."""
    is_summary = isinstance(request.task, Task) and request.task.is_summary
    if is_summary or "rank" in request.protocol.purposes:
        return None
    images = request.conversation.images if request.conversation else ()
    held = request.recorder.held_bytes + sum(len(image.url) for image in images)
    return held + (len(pending.input) if pending else 0)


class ReplyChannel(Channel, ABC):
    """One that also takes the reply back: an HTTP request, or a line of a batch."""

    can_ask_again = True
    """Whether its client could later ask for a stored response."""
    is_patient = False
    """Whether it has no client that could send it again, and so waits for a full engine."""

    @property
    def has_left(self) -> bool:
        return False

    @property
    def has_sent_output(self) -> bool:
        return False

    def hold(self, size: int | None) -> None:
        """Says how many bytes of the request stay in memory from now on. None is all of them."""

    def note_admitted(self, admission: Admission) -> None:
        """For a key with quotas."""

    @abstractmethod
    async def generate(self, writer: AnyWriter, recorder: Recorder) -> Sequence[Any]:
        """Runs the writer's job, and returns the choices whose ends it has yet to send.

        A stream returns none, since it records each choice as it ends, and sends that end.
        """

    @abstractmethod
    async def finish(
        self, writer: AnyWriter, on_sent: Callable[[], None], *, is_changed: bool
    ) -> None:
        """Sends the rest. The reply `is_changed` if it now says that it was not stored."""
