"""The store as an SQLite database: in memory, or in a file that the workers of one host share.

The same rules are in valkey.lua and valkey_records.lua.
"""

import json
import secrets
import sqlite3
import time
from collections.abc import Sequence
from math import inf
from pathlib import Path

from tokenway.store.base import (
    HOLD_SECONDS,
    HOUR,
    NO_HOLDS,
    OVERHEAD,
    SWEPT_AT_ONCE,
    Amendment,
    Change,
    Collection,
    Counted,
    Counter,
    DatedUsage,
    Holds,
    Listed,
    Query,
    Record,
    Records,
    Scan,
    Store,
    Totals,
    UsageRows,
    Written,
    apply,
)
from tokenway.store.sqlite_database import AMOUNTS, Database

_NAMED = "collection = ? AND owner = ? AND name = ?"
_NEXT_TO_GO = """
    SELECT id FROM records
    WHERE collection = :collection AND used IS NOT NULL AND id != :own AND owner = (
        SELECT owner FROM shares WHERE collection = :collection AND is_spare = 1
        AND (owner != :owner OR size > :own_spare) ORDER BY size DESC LIMIT 1
    ) ORDER BY used LIMIT 1
"""
_CLOSE = """
    INSERT OR IGNORE INTO closings VALUES (
        max(?, 1 + coalesce((SELECT seq FROM sqlite_sequence WHERE name = 'closings'), 0)), ?, ?, ?
    )
"""
_MICROSECOND = 1e-6


class SqliteStore(Store):
    kind = "sqlite"

    def __init__(self, path: Path | None = None, *, forgotten_after: int | None = None) -> None:
        """With `forgotten_after`, the file only stands for memory that so many workers share."""
        self.is_shared = path is not None
        self.is_on_disk = self.is_shared and not forgotten_after
        self._database = Database(path, forgotten_after)
        self._process = secrets.token_hex(8)
        self.records = _SqliteRecords(self._database)

    async def open(self) -> None:
        await self._database.open()
        await self._database.run(lambda _: None)

    async def close(self) -> None:
        await self._database.close()

    async def count(
        self, changes: Sequence[Change], usage: DatedUsage | None = None, holds: Holds = NO_HOLDS
    ) -> list[Counted]:
        def work(database: sqlite3.Connection) -> list[Counted]:
            if usage:
                _add_usage(database, *usage)
            return _apply(database, changes, self._process, dict(holds))

        return await self._database.run(work)

    async def usage_before(self, second: int) -> UsageRows:
        return await self._database.run(_usage_before, second)


def _apply(
    database: sqlite3.Connection, changes: Sequence[Change], process: str, holds: dict[str, int]
) -> list[Counted]:
    run, now = database.execute, time.time()
    run("DELETE FROM holds WHERE process = ? OR end <= ?", (process, now))
    elsewhere = [json.loads(amounts) for (amounts,) in run("SELECT amounts FROM holds")]
    counters = {}
    for name in {each.counter for change in changes for each in change.increments}:
        row = run("SELECT value, end FROM counters WHERE name = ?", [name]).fetchone()
        value, end = row or (0, 0)
        others = sum(amounts.get(name, 0) for amounts in elsewhere)
        counters[name] = Counter(value, end, holds.get(name, 0), others)
    results = [apply(change, counters, now) for change in changes]
    for name, counter in counters.items():
        run("REPLACE INTO counters VALUES (?, ?, ?)", (name, counter.value, counter.end))
        holds[name] = counter.held
    if any(holds.values()):
        run("INSERT INTO holds VALUES (?, ?, ?)", (process, json.dumps(holds), now + HOLD_SECONDS))
    return results


def _add_usage(database: sqlite3.Connection, rows: UsageRows, second: int) -> None:
    run, dated = database.execute, min(second, int(time.time()))
    query = f"SELECT second, {AMOUNTS} FROM totals WHERE key = ? AND model = ?"
    for pair, more in rows.items():
        last, *old = run(query, pair).fetchone() or (0, *Totals())
        now, totals = max(dated, last), more.plus(old)
        run("REPLACE INTO totals VALUES (?, ?, ?, ?, ?, ?, ?)", (*pair, now, *totals))
        for step in (1, HOUR):
            row = (*pair, step, now // step, now, *totals)
            run("REPLACE INTO history VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        run(
            "DELETE FROM history WHERE key = ? AND model = ? AND step = 1 AND slot < ?",
            (*pair, now - now % HOUR - HOUR),
        )


def _usage_before(database: sqlite3.Connection, second: int) -> UsageRows:
    query = (
        f"SELECT {AMOUNTS} FROM history WHERE key = ? AND model = ? AND step = ?"
        " AND slot <= ? AND second < ? ORDER BY slot DESC LIMIT 1"
    )
    run, rows = database.execute, {}
    for pair in run("SELECT key, model FROM totals").fetchall():
        found = (run(query, (*pair, step, second // step, second)) for step in (1, HOUR))
        rows[pair] = max(Totals(*cursor.fetchone() or ()) for cursor in found)
    return rows


def _end(collection: Collection, now: float) -> float:
    return inf if collection.seconds is None else now + collection.seconds


def _remove_expired(database: sqlite3.Connection, collection: Collection | None = None) -> bool:
    own = "collection = :name AND" if collection else ""
    query = f"""DELETE FROM records WHERE id IN
        (SELECT id FROM records WHERE {own} end <= :now LIMIT :most)"""
    values = {"name": collection and collection.name, "now": time.time(), "most": SWEPT_AT_ONCE}
    return database.execute(query, values).rowcount > 0


def _size(database: sqlite3.Connection, collection: Collection, *, only_kept: bool) -> int:
    query = "SELECT total(size) FROM sizes WHERE collection = ? AND NOT (is_spare AND ?)"
    return int(database.execute(query, (collection.name, only_kept)).fetchone()[0])


def _room(
    database: sqlite3.Connection, collection: Collection, owner: str, needed: int, is_spare: bool
) -> int:
    """It removes what has expired, for as long as there is less room than is needed."""
    query = "SELECT total(size) FROM shares WHERE collection = ? AND is_spare = 0 AND owner = ?"
    while True:
        own = int(database.execute(query, (collection.name, owner)).fetchone()[0])
        free = collection.max_bytes - _size(database, collection, only_kept=True)
        room = free if is_spare else int((free + own) * collection.share) - own
        if room >= needed or not _remove_expired(database, collection):
            return room


def _displace(
    database: sqlite3.Connection, collection: Collection, owner: str, own: int, own_spare: int
) -> int:
    """Removes spare records, but not `own`, until the collection fits. Returns their number."""
    count = 0
    values = {"collection": collection.name, "owner": owner, "own": own, "own_spare": own_spare}
    while _size(database, collection, only_kept=False) > collection.max_bytes:
        if not _remove_expired(database, collection):
            if (victim := database.execute(_NEXT_TO_GO, values).fetchone()) is None:
                break  # The limit has been lowered.
            count += database.execute("DELETE FROM records WHERE id = ?", victim).rowcount
    return count


def _parts(database: sqlite3.Connection, id: int, names: Sequence[str] | None) -> dict[str, bytes]:
    query = "SELECT name, data FROM record_parts WHERE record = ?"
    if names is not None:
        query += f" AND name IN ({', '.join('?' * len(names))})"
    return dict(database.execute(query, (id, *(names or ()))))


def _amend(
    database: sqlite3.Connection, collection: Collection, owner: str, amendment: Amendment
) -> Written:
    run, now, record = database.execute, time.time(), amendment.record
    named = (collection.name, owner, record.name)
    run(f"DELETE FROM records WHERE {_NAMED} AND end <= ?", (*named, now))
    find = f"SELECT id, size, used IS NOT NULL FROM records WHERE {_NAMED}"
    own, before, was_spare = run(find, named).fetchone() or (None, 0, True)
    old = _parts(database, own, [*amendment.expected, *record.parts]) if own else {}
    if any(old.get(name, b"") != data for name, data in amendment.expected.items()):
        return Written("conflict")
    size = before or OVERHEAD
    size += sum(len(data) - len(old.get(name, b"")) for name, data in record.parts.items())
    is_spare = bool(was_spare) and amendment.is_spare
    needed = size if was_spare else size - before
    if size > (amendment.max_bytes or size):
        return Written("full")
    if own:  # First, so that it cannot expire while room is made.
        run("UPDATE records SET end = ? WHERE id = ?", (_end(collection, now), own))
    if needed > max(0, _room(database, collection, owner, needed, is_spare)):
        return Written("full")
    state = (size, _end(collection, now), now if is_spare else None)
    if own:
        run("UPDATE records SET size = ?, end = ?, used = ? WHERE id = ?", (*state, own))
    else:
        row = (*named, record.parent, *state)
        own = run("INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
    displaced = _displace(database, collection, owner, own or 0, size * is_spare)
    for part in record.parts.items():
        run("REPLACE INTO record_parts VALUES (?, ?, ?)", (own, *part))
    if amendment.closes:
        run(_CLOSE, (int(now / _MICROSECOND), own, collection.name, owner))
    return Written("done", displaced)


def _read(
    database: sqlite3.Connection, collection: Collection, owner: str, query: Query
) -> list[Record]:
    run, now = database.execute, time.time()
    find = f"SELECT id, parent FROM records WHERE {_NAMED} AND end > ?"
    renew = "UPDATE records SET end = ?, used = CASE WHEN used IS NOT NULL THEN ? END WHERE id = ?"
    found: list[Record] = []
    names, room = list(query.names), query.max_bytes
    for name in names:
        for id, parent in run(find, (collection.name, owner, name, now)).fetchall():
            record = Record(name, _parts(database, id, query.parts), parent)
            if (room := room - record.size) < 0 and found:
                return found
            if query.renews:
                run(renew, (_end(collection, now), now - len(found) * _MICROSECOND, id))
            found.append(record)
            if query.follows_parents and parent:
                names.append(parent)
    return found


def _delete(database: sqlite3.Connection, collection: Collection, owner: str, name: str) -> bool:
    query = f"DELETE FROM records WHERE {_NAMED} AND end > ?"
    return database.execute(query, (collection.name, owner, name, time.time())).rowcount > 0


def _scan(database: sqlite3.Connection, collection: Collection, scan: Scan) -> list[Listed]:
    owned = "" if scan.owner is None else "AND listed.owner = :owner"
    names = {f"part{number}": name for number, name in enumerate(scan.parts)}
    data = [f"(SELECT data FROM record_parts WHERE record = id AND name = :{n})" for n in names]
    columns = ", ".join(["listed.owner, name, end", *data])
    if scan.closed_after is None:
        query = f"""SELECT id, {columns} FROM records AS listed
            WHERE collection = :name {owned} AND id < :before ORDER BY id DESC LIMIT :most"""
    else:
        query = f"""SELECT place, {columns}
            FROM closings AS listed CROSS JOIN records ON id = record
            WHERE listed.collection = :name {owned} AND place > :closed_after
            ORDER BY place LIMIT :most"""
    rows = database.execute(query, {"name": collection.name, **scan._asdict(), **names})
    listed, now = [], time.time()
    for place, owner, name, end, *found in rows.fetchall():
        parts = {part: own for part, own in zip(scan.parts, found, strict=True) if own is not None}
        listed.append(Listed(place, owner, Record(name, parts) if end > now else None))
    return listed


def _owners(database: sqlite3.Connection, collection: Collection, name: str) -> list[str]:
    query = """SELECT DISTINCT owner FROM shares CROSS JOIN records USING (collection, owner)
        WHERE collection = ? AND name = ? AND end > ?"""
    return [owner for (owner,) in database.execute(query, (collection.name, name, time.time()))]


def _lift_ends(database: sqlite3.Connection, collection: Collection) -> bool:
    query = """UPDATE records SET end = ?1 WHERE id IN
        (SELECT id FROM records WHERE collection = ?2 AND end > ?3 AND end < ?1 LIMIT 1000)"""
    return database.execute(query, (inf, collection.name, time.time())).rowcount > 0


class _SqliteRecords(Records):
    def __init__(self, database: Database) -> None:
        self._database = database

    async def amend(self, collection: Collection, owner: str, amendment: Amendment) -> Written:
        written = await self._database.run(_amend, collection, owner, amendment)
        if written.outcome == "done" and not amendment.is_spare:
            await self._database.sync()
        return written

    async def room(self, collection: Collection, owner: str) -> int:
        return await self._database.run(_room, collection, owner, 1, False)

    async def read(self, collection: Collection, owner: str, query: Query) -> list[Record]:
        return await self._database.run(_read, collection, owner, query)

    async def delete(self, collection: Collection, owner: str, name: str) -> bool:
        if existed := await self._database.run(_delete, collection, owner, name):
            await self._database.sync()
        return existed

    async def scan(self, collection: Collection, scan: Scan) -> list[Listed]:
        return await self._database.run(_scan, collection, scan)

    async def owners(self, collection: Collection, name: str) -> list[str]:
        return await self._database.run(_owners, collection, name)

    async def lift_ends(self, collection: Collection) -> bool:
        return await self._database.run(_lift_ends, collection)

    async def sweep(self) -> bool:
        return await self._database.run(_remove_expired)
