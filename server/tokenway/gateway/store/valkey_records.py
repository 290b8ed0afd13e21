"""Bounded records in Valkey. The work is done there, by valkey_records.lua."""

import json
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

from valkey.asyncio import Valkey
from valkey.client import NEVER_DECODE

from tokenway.gateway.store.base import VERSION
from tokenway.gateway.store.records import (
    OVERHEAD,
    SWEPT_PER_WRITE,
    Collection,
    Query,
    Record,
    Records,
)


class ValkeyRecords(Records):
    def __init__(self, client: Valkey, result: Callable[[Awaitable[Any]], Awaitable[Any]]) -> None:
        """`result` awaits a script's reply, checks its version, and names its failures."""
        self._execute: Callable[..., Awaitable[Any]] = client.execute_command
        self._result = result
        self._source = files("tokenway.gateway.store").joinpath("valkey_records.lua").read_text()

    def _call(self, operation: str, argument: Any, *data: bytes) -> Awaitable[Any]:
        """Not as a registered script, whose reply the client would decode as text."""
        command = ("EVAL", self._source, 0, VERSION, operation, json.dumps(argument), *data)
        return self._result(self._execute(*command, **{NEVER_DECODE: True}))

    async def put(self, collection: Collection, owner: str, record: Record) -> bool:
        if record.size > collection.max_bytes:
            return False
        argument = {
            "collection": collection,
            "owner": owner,
            "name": record.name,
            "parent": record.parent,
            "parts": list(record.parts),
            "size": record.size,
            "swept": SWEPT_PER_WRITE,
        }
        return bool(await self._call("put", argument, *record.parts.values()))

    async def read(self, collection: Collection, owner: str, query: Query) -> list[Record]:
        argument = {"collection": collection, "owner": owner, "query": query, "overhead": OVERHEAD}
        records = []
        for name, (parent, *values) in await self._call("read", argument):
            pairs = zip(query.parts, values, strict=True)
            parts = {part: data for part, data in pairs if data is not None}
            records.append(Record(name.decode(), parts, parent.decode()))
        return records

    async def delete(self, collection: Collection, owner: str, name: str) -> bool:
        argument = {"collection": collection, "owner": owner, "name": name}
        return bool(await self._call("delete", argument))
