"""Bounded records in Valkey. The work is done there, by valkey_records.lua."""

import json
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any, cast

from valkey.asyncio import Valkey
from valkey.client import NEVER_DECODE
from valkey.exceptions import NoScriptError

from tokenway.gateway.store.base import VERSION
from tokenway.gateway.store.records import (
    OVERHEAD,
    SWEPT_PER_WRITE,
    Amendment,
    Collection,
    Listed,
    Outcome,
    Query,
    Record,
    Records,
    Scan,
)


def _record(name: bytes, fields: list[bytes]) -> Record:
    values = {field.decode(): data for field, data in zip(fields[::2], fields[1::2], strict=True)}
    parent = values.pop("parent").decode()
    return Record(name.decode(), {f.removeprefix("part:"): v for f, v in values.items()}, parent)


def _to_write(collection: Collection, owner: str, record: Record) -> dict[str, Any]:
    return {
        "collection": collection,
        "owner": owner,
        "name": record.name,
        "parent": record.parent,
        "parts": list(record.parts),
        "size": record.size,
        "swept": SWEPT_PER_WRITE,
    }


class ValkeyRecords(Records):
    def __init__(self, client: Valkey, result: Callable[[Awaitable[Any]], Awaitable[Any]]) -> None:
        """`result` awaits a script's reply, checks its version, and names its failures."""
        self._execute: Callable[..., Awaitable[Any]] = client.execute_command
        self._result = result
        self._source = files("tokenway.gateway.store").joinpath("valkey_records.lua").read_text()
        self._digest = client.register_script(self._source).sha

    def _call(self, operation: str, argument: Any, *data: bytes) -> Awaitable[Any]:
        return self._result(self._run(0, VERSION, operation, json.dumps(argument), *data))

    async def _run(self, *arguments: Any) -> Any:
        """Not as a registered script, whose reply the client would decode as text."""
        try:
            return await self._execute("EVALSHA", self._digest, *arguments, **{NEVER_DECODE: True})
        except NoScriptError:
            return await self._execute("EVAL", self._source, *arguments, **{NEVER_DECODE: True})

    async def put(self, collection: Collection, owner: str, record: Record) -> bool:
        if record.size > collection.max_bytes:
            return False
        argument = _to_write(collection, owner, record)
        return bool(await self._call("put", argument, *record.parts.values()))

    async def read(self, collection: Collection, owner: str, query: Query) -> list[Record]:
        argument = {"collection": collection, "owner": owner, "query": query, "overhead": OVERHEAD}
        return [_record(*found) for found in await self._call("read", argument)]

    async def delete(self, collection: Collection, owner: str, name: str) -> bool:
        argument = {"collection": collection, "owner": owner, "name": name}
        return bool(await self._call("delete", argument))

    async def amend(self, collection: Collection, owner: str, amendment: Amendment) -> Outcome:
        record, expected, max_bytes = amendment
        argument = _to_write(collection, owner, record) | {
            "expected": list(expected),
            "max_bytes": min(collection.max_bytes, max_bytes or collection.max_bytes),
            "overhead": OVERHEAD,
        }
        outcome = await self._call("amend", argument, *record.parts.values(), *expected.values())
        return cast(Outcome, outcome.decode())

    async def scan(self, collection: Collection, scan: Scan) -> list[Listed]:
        argument = {"collection": collection, "scan": scan, "overhead": OVERHEAD}
        return [
            Listed(place, _record(name, fields) if fields else None)
            for place, name, fields in await self._call("scan", argument)
        ]

    async def owners(self, collection: Collection, name: str) -> list[str]:
        owners = await self._call("owners", {"collection": collection, "name": name})
        return [owner.decode() for owner in owners]
