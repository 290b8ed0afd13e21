"""Whether one response is stored, and what its client is told if it is not."""

from tokenway.core import metrics
from tokenway.core.conversation import Json
from tokenway.core.errors import StoreFailed
from tokenway.gateway.prepare import Prepared
from tokenway.gateway.stored_responses import StoredResponses
from tokenway.protocols.long_json import dumps
from tokenway.protocols.responses.request import ResponsesBody
from tokenway.protocols.responses.writer import ResponsesWriter
from tokenway.store.access import count_refusal


class Storing:
    """Even a strict model goes on without a store that fails, since the output is the same."""

    _writer: ResponsesWriter

    def __init__(self, request: Prepared, responses: StoredResponses, notes: Json) -> None:
        self._responses = responses
        self._caller = request.caller
        self._model = request.served.name
        self._notes = notes
        self.input = dumps(request.body.sent_input)

    def start(self, writer: ResponsesWriter) -> None:
        """A stream's headers can tell only of a failure that is known by now."""
        self._writer, writer.is_stored = writer, True
        if not self._responses.is_up:
            self._give_up(StoreFailed("The store is down, so no response can be stored."))

    async def finish(self) -> bool:
        """Await it before the reply's end is sent. Returns false if the reply has changed."""
        try:
            if self._writer.is_stored:
                await self._responses.put(self._caller, self._writer.whole(), self.input)
        except StoreFailed as error:
            self._give_up(error)
            return False
        return True

    def _give_up(self, cause: StoreFailed) -> None:
        count_refusal("response", self._caller.name, cause)
        self._writer.is_stored = False
        self._writer.store_error = {"code": cause.code, "message": cause.message}
        self._notes["adjusted"] = ["store", *self._notes.get("adjusted", ())]
        metrics.ADJUSTED.labels("store", self._model).inc()


def plan_storing(
    request: Prepared, responses: StoredResponses | None, notes: Json
) -> Storing | None:
    """`responses` is None where nothing could ask for a response again."""
    body = request.body
    if not isinstance(body, ResponsesBody) or body.store is False:
        return None
    if responses and responses.is_on:
        return Storing(request, responses, notes)
    if body.store:
        request.adjustments.add("store", "No response is stored here.")
    return None
