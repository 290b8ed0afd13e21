"""Keeps responses in the store, and finds them again for the key that made them."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import filterfalse
from typing import NamedTuple

from tokenway.config.server_settings import ServerSettings
from tokenway.config.values import MIB
from tokenway.core import metrics
from tokenway.core.conversation import Json
from tokenway.core.errors import NotFound, StoreFailed
from tokenway.core.threads import compute
from tokenway.gateway.callers import Caller
from tokenway.gateway.prepare import Prepared
from tokenway.protocols.long_json import dumps
from tokenway.protocols.responses import stored
from tokenway.protocols.responses.ids import place_of, token_of
from tokenway.protocols.responses.request import Recalled, ResponsesBody
from tokenway.protocols.responses.stored import (
    FIELDS,
    INPUT,
    OUTPUT,
    ItemReader,
    Page,
    Placed,
    page_of,
)
from tokenway.protocols.responses.writer import ResponsesWriter
from tokenway.store.access import StoreAccess, count_refusal, share_is_full
from tokenway.store.base import Amendment, Collection, Query, Record
from tokenway.store.ledger import Ledger

_ADDED_MESSAGES = 2
"""The instructions, and the note on a lost start."""


class UnknownPreviousResponse(NotFound):
    code = "previous_response_not_found"


class _Chain(NamedTuple):
    items: list[Placed]
    is_cut: bool


class StoredResponses:
    def __init__(self, ledger: Ledger, settings: ServerSettings) -> None:
        self._ledger = ledger
        self._settings = settings
        usual = 8192 * MIB if ledger.is_on_disk else 256 * MIB
        self._collection = Collection(
            "responses", settings.stored_responses_bytes or usual, settings.stored_responses_ttl
        )
        self._access = StoreAccess(ledger, "stored response")
        self._records = self._access.records
        self.is_on = not settings.disable_stored_responses

    @property
    def is_up(self) -> bool:
        return self._ledger.is_store_up

    async def put(self, caller: Caller, response: Json, input: bytes) -> None:
        token, parent = (token_of(response[n] or "") or "" for n in ("id", "previous_response_id"))
        amendment = Amendment(Record(token, stored.to_parts(response, input), parent))
        collection = self._collection._replace(share=self._access.holders.share)
        async with self._records() as records:
            written = await records.amend(collection, self._owner(caller), amendment)
        if written.outcome != "done":
            raise share_is_full("response", "--stored-responses-bytes")

    async def get(self, caller: Caller, id: str) -> Json:
        if not (records := await self._read(caller, [token_of(id)], [FIELDS, OUTPUT])):
            raise NotFound(self._missing(), "id")
        return dict(
            await compute(lambda: stored.to_response(records[0].parts), reads=records[0].size)
        )

    async def delete(self, caller: Caller, id: str) -> None:
        if token := token_of(id):
            async with self._records() as records:
                owners = [self._owner(caller)]
                if caller.key.is_admin:  # Nobody else could, once their key is gone.
                    found = await records.owners(self._collection, token)
                    owners += filterfalse(self._ledger.holders.has_responses_under, found)
                for owner in owners:
                    if await records.delete(self._collection, owner, token):
                        return
        raise NotFound(self._missing(), "id")

    async def input_items(self, caller: Caller, id: str, page: Page) -> Json:
        """All that the response was made from, the earlier turns of its chain included."""
        token = token_of(id)
        chain = await self._chain(caller, id, self._settings.max_messages)
        if chain is None:
            raise NotFound(self._missing(), "id")
        items = [each for each in chain.items if each.place.is_input or each.place.token != token]
        found = await self._referenced(caller, [each.item for each in items])
        return dict(await compute(lambda: page_of(items, found, page)))

    async def recall(self, caller: Caller, body: ResponsesBody) -> Recalled:
        """What it finds is kept for longer, so a conversation in use keeps its start."""
        chain = _Chain([], is_cut=False)
        if id := body.previous_response_id:
            room = self._settings.max_messages - len(body.sent_input) - _ADDED_MESSAGES
            if not (known := await self._chain(caller, id, room, renews=True)):
                advice = "Send the whole history as `input`."
                raise UnknownPreviousResponse(f"{self._missing()} {advice}", "previous_response_id")
            chain = known
        items, found = [each.item for each in chain.items] + body.sent_input, {}
        with suppress(StoreFailed):  # The conversation goes on, with notes in their places.
            found = await self._referenced(caller, items, renews=True)
        recalled: Recalled = await compute(
            lambda: stored.recalled(chain.items, found, is_cut=chain.is_cut)
        )
        return recalled

    async def _chain(
        self, caller: Caller, id: str, most_items: int, *, renews: bool = False
    ) -> _Chain | None:
        records = await self._read(
            caller, [token_of(id)], [INPUT, OUTPUT], follows_parents=True, renews=renews
        )

        def parse() -> _Chain:
            turns: list[list[Placed]] = []
            reader, room = ItemReader(self._settings), most_items
            for record in records:
                turn = reader.read(record.name, record.parts)
                if turn is None or ((room := room - len(turn)) < 0 and turns):
                    break
                turns.append(turn)
            items = [item for turn in reversed(turns) for item in turn]
            return _Chain(items, is_cut=bool(records[len(turns) - 1].parent))

        return (
            await compute(parse, reads=sum(record.size for record in records)) if records else None
        )

    async def _referenced(
        self, caller: Caller, items: Sequence[Json], *, renews: bool = False
    ) -> dict[str, Json]:
        ids = filter(None, map(stored.referenced_id, reversed(items)))
        places = {id: place for id in ids if (place := place_of(id))}
        records = []
        for part in (OUTPUT, INPUT):
            tokens = (p.token for p in places.values() if p.is_input == (part == INPUT))
            records += await self._read(caller, [*dict.fromkeys(tokens)], [part], renews=renews)

        def parse() -> dict[str, Json]:
            reader = ItemReader(self._settings)
            at = {
                place: item for r in records for place, item in reader.read(r.name, r.parts) or ()
            }
            found = {id: at[place] for id, place in places.items() if place in at}
            stored.check_references(items, found, self._settings)
            return found

        return await compute(parse, reads=sum(record.size for record in records)) if records else {}

    async def _read(
        self, caller: Caller, tokens: Sequence[str | None], parts: Sequence[str], **options: bool
    ) -> list[Record]:
        if not (names := list(filter(None, tokens))):
            return []
        query = Query(names, parts, self._settings.max_body_bytes, **options)
        async with self._records() as records:
            return await records.read(self._collection, self._owner(caller), query)

    def _owner(self, caller: Caller) -> str:
        has_key = caller.owner == caller.key.digest
        return self._access.holders.first_digest_of(caller.key) if has_key else caller.owner

    def _missing(self) -> str:
        if not self.is_on:
            return "This server stores no responses (--disable-stored-responses)."
        return (
            "This key has no stored response of that id. It may have expired or been deleted, or "
            "it came with `store: false`."
        )


class PendingResponse:
    """One that is to be stored when it ends, and what its client is told if that fails.

    Even a strict model goes on without a store that fails, since the output is the same.
    """

    _writer: ResponsesWriter

    def __init__(self, request: Prepared, responses: StoredResponses, input: bytes) -> None:
        self._responses = responses
        self._caller = request.caller
        self._model = request.served.name
        self._notes = request.channel.notes
        self.input = input

    def start(self, writer: ResponsesWriter) -> None:
        """A stream's headers can tell only of a failure that is known by now."""
        self._writer, writer.is_stored = writer, True
        if not self._responses.is_up:
            self._give_up(StoreFailed("The store is down, so no response can be stored."))

    async def store(self) -> bool:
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


async def pending_response(
    request: Prepared, responses: StoredResponses | None
) -> PendingResponse | None:
    """None if it is not to be stored. `responses` is None where nothing could ask for it again."""
    body = request.body
    if not isinstance(body, ResponsesBody) or body.store is False:
        return None
    if responses and responses.is_on:
        return PendingResponse(request, responses, await compute(lambda: dumps(body.sent_input)))
    if body.store:
        request.adjustments.add("store", "No response is stored here.")
    return None
