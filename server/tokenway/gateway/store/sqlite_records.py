"""Bounded records in SQLite. The same rules are in valkey_records.lua."""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, cast

from tokenway.core.errors import StoreFailed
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

# The parts have a table of their own, so that renewing a record does not rewrite them.
_SCHEMA = {
    "TABLE records": "(id INTEGER PRIMARY KEY, collection, owner, name, parent, size, end)",
    "UNIQUE INDEX records_by_name": "ON records (collection, owner, name)",
    "INDEX records_by_owner": "ON records (collection, owner, end)",
    "INDEX records_by_end": "ON records (end)",
    "INDEX records_in_order": "ON records (collection, id)",
    "INDEX records_of_owner_in_order": "ON records (collection, owner, id)",
    "TABLE record_parts": "(record INTEGER, name, data, PRIMARY KEY (record, name))",
    "TABLE owners": "(collection, owner, size, PRIMARY KEY (collection, owner)) WITHOUT ROWID",
    "INDEX owners_by_size": "ON owners (collection, size)",
    "TABLE collections": "(name PRIMARY KEY, size) WITHOUT ROWID",
    "TRIGGER record_added": """AFTER INSERT ON records BEGIN
        INSERT INTO owners VALUES (new.collection, new.owner, new.size)
            ON CONFLICT (collection, owner) DO UPDATE SET size = size + new.size;
        INSERT INTO collections VALUES (new.collection, new.size)
            ON CONFLICT (name) DO UPDATE SET size = size + new.size;
    END""",
    "TRIGGER record_resized": """AFTER UPDATE OF size ON records BEGIN
        UPDATE owners SET size = size + new.size - old.size
            WHERE collection = old.collection AND owner = old.owner;
        UPDATE collections SET size = size + new.size - old.size WHERE name = old.collection;
    END""",
    "TRIGGER record_removed": """AFTER DELETE ON records BEGIN
        DELETE FROM record_parts WHERE record = old.id;
        UPDATE owners SET size = size - old.size
            WHERE collection = old.collection AND owner = old.owner;
        DELETE FROM owners WHERE collection = old.collection AND size = 0;
        UPDATE collections SET size = size - old.size WHERE name = old.collection;
    END""",
}
_NAMED = "collection = ? AND owner = ? AND name = ?"
_NEXT_TO_GO = """
    SELECT id FROM records WHERE collection = :name AND owner = (
        SELECT owner FROM owners WHERE collection = :name ORDER BY size DESC LIMIT 1
    ) ORDER BY end LIMIT 1
"""
_MICROSECOND = 1e-6
_SWEEP_SECONDS = 60


def create_record_tables(database: sqlite3.Connection) -> None:
    for subject, definition in _SCHEMA.items():
        kind, _, name = subject.rpartition(" ")
        database.execute(f"CREATE {kind} IF NOT EXISTS {name} {definition}")


def _remove_expired(database: sqlite3.Connection, most: int) -> int:
    query = "DELETE FROM records WHERE id IN (SELECT id FROM records WHERE end <= ? LIMIT ?)"
    return database.execute(query, (time.time(), most)).rowcount


def _make_room(database: sqlite3.Connection, collection: Collection, own: int | None) -> bool:
    """Returns false if the record `own` would be the next to go."""
    run, total = database.execute, "SELECT size FROM collections WHERE name = ?"
    while run(total, [collection.name]).fetchone()[0] > collection.max_bytes:
        if not _remove_expired(database, 1):
            (victim,) = run(_NEXT_TO_GO, {"name": collection.name}).fetchone()
            if victim == own:
                return False
            run("DELETE FROM records WHERE id = ?", [victim])
    return True


def _parts(database: sqlite3.Connection, id: int, names: Sequence[str] | None) -> dict[str, bytes]:
    query = "SELECT name, data FROM record_parts WHERE record = ?"
    if names is not None:
        query += f" AND name IN ({', '.join('?' * len(names))})"
    return dict(database.execute(query, (id, *(names or ()))))


def _put(database: sqlite3.Connection, collection: Collection, owner: str, record: Record) -> bool:
    run, named = database.execute, (collection.name, owner, record.name)
    run(f"DELETE FROM records WHERE {_NAMED}", named)
    _remove_expired(database, SWEPT_PER_WRITE)
    row = (*named, record.parent, record.size, time.time() + collection.seconds)
    own = run("INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?)", row).lastrowid
    if not _make_room(database, collection, own):
        run("DELETE FROM records WHERE id = ?", [own])
        return False
    for part in record.parts.items():
        run("INSERT INTO record_parts VALUES (?, ?, ?)", (own, *part))
    return True


def _amend(
    database: sqlite3.Connection, collection: Collection, owner: str, amendment: Amendment
) -> Outcome:
    run, now, (record, expected, max_bytes) = database.execute, time.time(), amendment
    find = f"SELECT id, size FROM records WHERE {_NAMED} AND end > ?"
    own, before = run(find, (collection.name, owner, record.name, now)).fetchone() or (None, 0)
    old = _parts(database, own, [*expected, *record.parts]) if own else {}
    if any(old.get(name, b"") != data for name, data in expected.items()):
        return "conflict"
    size = before or OVERHEAD
    size += sum(len(data) - len(old.get(name, b"")) for name, data in record.parts.items())
    if size > min(collection.max_bytes, max_bytes or size):
        return "full"
    if not own:
        return "done" if _put(database, collection, owner, record) else "full"
    run("UPDATE records SET size = ?, end = ? WHERE id = ?", (size, now + collection.seconds, own))
    if not _make_room(database, collection, own):
        run("UPDATE records SET size = ? WHERE id = ?", (before, own))
        return "full"
    for part in record.parts.items():
        run("REPLACE INTO record_parts VALUES (?, ?, ?)", (own, *part))
    return "done"


def _read(
    database: sqlite3.Connection, collection: Collection, owner: str, query: Query
) -> list[Record]:
    run, now = database.execute, time.time()
    find = f"SELECT id, parent FROM records WHERE {_NAMED} AND end > ?"
    found: list[Record] = []
    names, room = list(query.names), query.max_bytes
    for name in names:
        for id, parent in run(find, (collection.name, owner, name, now)).fetchall():
            record = Record(name, _parts(database, id, query.parts), parent)
            if (room := room - record.size) < 0 and found:
                return found
            if query.renews:
                end = now + collection.seconds - len(found) * _MICROSECOND
                run("UPDATE records SET end = ? WHERE id = ?", (end, id))
            found.append(record)
            if query.follows_parents and parent:
                names.append(parent)
    return found


def _delete(database: sqlite3.Connection, collection: Collection, owner: str, name: str) -> bool:
    query = f"DELETE FROM records WHERE {_NAMED} AND end > ?"
    return database.execute(query, (collection.name, owner, name, time.time())).rowcount > 0


def _scan(database: sqlite3.Connection, collection: Collection, scan: Scan) -> list[Listed]:
    owned = "" if scan.owner is None else "AND owner = :owner"
    query = f"""SELECT id, name, end FROM records WHERE collection = :name {owned}
        AND id < :before ORDER BY id DESC LIMIT :most"""
    rows, now = database.execute(query, {"name": collection.name, **scan._asdict()}), time.time()
    return [
        Listed(id, Record(name, _parts(database, id, scan.parts)) if end > now else None)
        for id, name, end in rows.fetchall()
    ]


def _owners(database: sqlite3.Connection, collection: Collection, name: str) -> list[str]:
    query = """SELECT owner FROM owners CROSS JOIN records USING (collection, owner)
        WHERE collection = ? AND name = ? AND end > ?"""
    return [owner for (owner,) in database.execute(query, (collection.name, name, time.time()))]


class SqliteRecords(Records):
    def __init__(self, transaction: Callable[..., Awaitable[Any]]) -> None:
        """`transaction(work, *arguments)` calls `work(database, *arguments)`."""
        self._transaction = transaction
        self._sweeper: asyncio.Task[None] | None = None

    def start_sweeping(self) -> None:
        """What has expired is never found, but should not stay until the next write either."""
        self._sweeper = asyncio.create_task(self._sweep())

    def stop_sweeping(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with suppress(StoreFailed):
                while await self._transaction(_remove_expired, SWEPT_PER_WRITE):
                    pass

    async def put(self, collection: Collection, owner: str, record: Record) -> bool:
        fits = record.size <= collection.max_bytes
        return fits and bool(await self._transaction(_put, collection, owner, record))

    async def read(self, collection: Collection, owner: str, query: Query) -> list[Record]:
        return list(await self._transaction(_read, collection, owner, query))

    async def delete(self, collection: Collection, owner: str, name: str) -> bool:
        return bool(await self._transaction(_delete, collection, owner, name))

    async def amend(self, collection: Collection, owner: str, amendment: Amendment) -> Outcome:
        return cast(Outcome, await self._transaction(_amend, collection, owner, amendment))

    async def scan(self, collection: Collection, scan: Scan) -> list[Listed]:
        return list(await self._transaction(_scan, collection, scan))

    async def owners(self, collection: Collection, name: str) -> list[str]:
        return list(await self._transaction(_owners, collection, name))
