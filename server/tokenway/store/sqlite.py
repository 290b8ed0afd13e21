"""The store as an SQLite database: in memory, or in a file that the workers of one host share."""

import json
import secrets
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

from tokenway.store.base import (
    HOLD_SECONDS,
    HOUR,
    NO_HOLDS,
    Change,
    Counted,
    Counter,
    DatedUsage,
    Holds,
    Store,
    Totals,
    UsageRows,
    apply,
)
from tokenway.store.sqlite_database import Database
from tokenway.store.sqlite_records import SqliteRecords
from tokenway.store.sqlite_schema import AMOUNTS


class SqliteStore(Store):
    kind = "sqlite"

    def __init__(self, path: Path | None = None, *, forgotten_after: int | None = None) -> None:
        """With `forgotten_after`, the file only stands for memory that so many workers share."""
        self.is_shared = path is not None
        self.is_on_disk = self.is_shared and not forgotten_after
        self._database = Database(path, forgotten_after)
        self._process = secrets.token_hex(8)
        self.records = SqliteRecords(self._database)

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
