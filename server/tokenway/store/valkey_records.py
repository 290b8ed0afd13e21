"""Bounded records in Valkey. The work is done there, by valkey_records.lua."""

from contextlib import suppress
from typing import Any

from tokenway.core.errors import StoreReadOnly
from tokenway.store.records import (
    OVERHEAD,
    SWEPT_AT_ONCE,
    Amendment,
    Collection,
    Listed,
    Query,
    Record,
    Records,
    Scan,
    Written,
)
from tokenway.store.valkey_scripts import Access, Scripts


def _record(name: str, fields: list[bytes]) -> Record:
    values = {field.decode(): data for field, data in zip(fields[::2], fields[1::2], strict=True)}
    parent = values.pop("parent").decode()
    return Record(name, {f.removeprefix("part:"): v for f, v in values.items()}, parent)


class ValkeyRecords(Records):
    def __init__(self, scripts: Scripts) -> None:
        self._scripts = scripts

    async def _run(self, access: Access, operation: str, *data: bytes, **call: Any) -> Any:
        call |= {"overhead": OVERHEAD, "swept": SWEPT_AT_ONCE}
        return await self._scripts.run(("valkey_records",), access, operation, call, *data)

    async def amend(self, collection: Collection, owner: str, amendment: Amendment) -> Written:
        record, expected = amendment.record, amendment.expected
        outcome, displaced = await self._run(
            "change" if amendment.is_vital else "grow",
            "amend",
            *record.parts.values(),
            *expected.values(),
            collection=collection,
            owner=owner,
            name=record.name,
            parent=record.parent,
            parts=list(record.parts),
            expected=list(expected),
            max_bytes=amendment.max_bytes,
            is_spare=amendment.is_spare,
        )
        return Written(outcome.decode(), displaced)

    async def room(self, collection: Collection, owner: str) -> int:
        return int(await self._run("grow", "room", collection=collection, owner=owner))

    async def read(self, collection: Collection, owner: str, query: Query) -> list[Record]:
        async def read(access: Access, query: Query) -> list[Record]:
            found = await self._run(access, "read", collection=collection, owner=owner, query=query)
            return [_record(name.decode(), fields) for name, fields in found]

        if query.renews:
            with suppress(StoreReadOnly):
                return await read("change", query)
        return await read("read", query._replace(renews=False))

    async def delete(self, collection: Collection, owner: str, name: str) -> bool:
        call = {"collection": collection, "owner": owner, "name": name}
        return bool(await self._run("change", "delete", **call))

    async def scan(self, collection: Collection, scan: Scan) -> list[Listed]:
        listed = []
        for place, id, fields in await self._run("read", "scan", collection=collection, scan=scan):
            owner, _, name = id.decode().partition(" ")
            listed.append(Listed(place, owner, _record(name, fields) if fields else None))
        return listed

    async def owners(self, collection: Collection, name: str) -> list[str]:
        owners = await self._run("read", "owners", collection=collection, name=name)
        return [owner.decode() for owner in owners]

    async def lift_ends(self, collection: Collection) -> bool:
        return bool(await self._run("change", "lift_ends", collection=collection))

    async def sweep(self) -> bool:
        return bool(await self._run("change", "sweep"))
