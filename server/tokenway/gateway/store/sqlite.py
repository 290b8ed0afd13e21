"""The store as an SQLite database: in memory, or in a file that the workers of one host share."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tokenway.core.errors import SetupError, StoreFailed
from tokenway.gateway.store.base import (
    HOUR,
    VERSION,
    Change,
    Counted,
    Counter,
    DatedUsage,
    Store,
    Totals,
    UsageRows,
    apply,
    check_version,
)
from tokenway.gateway.store.sqlite_records import SqliteRecords, create_record_tables

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"tkwy")
_BUSY_SECONDS = 2
_AMOUNTS = ", ".join(Totals._fields)
_TABLES = (
    "CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER, end REAL) WITHOUT ROWID",
    f"CREATE TABLE totals (key, model, second, {_AMOUNTS}, PRIMARY KEY (key, model)) WITHOUT ROWID",
    # The totals as they were at `second`, the last change in a slot of `step` seconds.
    f"CREATE TABLE history (key, model, step, slot, second, {_AMOUNTS},"
    " PRIMARY KEY (key, model, step, slot)) WITHOUT ROWID",
)


class SqliteStore(Store):
    kind = "sqlite"
    _database: sqlite3.Connection

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self.is_shared = path is not None
        # A lock that another process holds, or a slow disk, must not hold up the event loop.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self.records: SqliteRecords = SqliteRecords(
            lambda work, *arguments: self._run(lambda: work(self._database, *arguments))
        )

    async def open(self) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._open)
        except sqlite3.Error as error:
            raise SetupError(f"Cannot use {self._path} as the store: {error}.") from None
        self.records.start_sweeping()

    def _open(self) -> None:
        if self._path:  # It will hold users' text. If it cannot be made, SQLite says why.
            with suppress(OSError):
                self._path.touch(0o600, exist_ok=False)
        self._database = sqlite3.connect(
            self._path or ":memory:", _BUSY_SECONDS, isolation_level=None
        )
        self._transaction(self._create)
        self._use_write_ahead_log()
        self._database.execute("PRAGMA synchronous = NORMAL")

    def _use_write_ahead_log(self) -> None:
        """For this one step SQLite does not wait for a lock, which another worker may hold."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._database.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _create(self) -> None:
        run = self._database.execute
        if not run("SELECT 1 FROM sqlite_master").fetchone():
            for statement in _TABLES:
                run(statement)
            run(f"PRAGMA application_id = {_APPLICATION_ID}")
            run(f"PRAGMA user_version = {VERSION}")
        if run("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise SetupError(f"{self._path} is another program's database.")
        check_version(run("PRAGMA user_version").fetchone()[0], str(self._path))
        create_record_tables(self._database)

    async def close(self) -> None:
        self.records.stop_sweeping()
        if hasattr(self, "_database"):
            await asyncio.get_running_loop().run_in_executor(self._thread, self._database.close)
        self._thread.shutdown()

    def _transaction(self, work: Callable[[], T]) -> T:
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            return work()

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(self._transaction, work))
        except sqlite3.Error as error:
            raise StoreFailed(f"The store failed: {error}.") from None

    async def count(
        self, changes: Sequence[Change], usage: DatedUsage | None = None
    ) -> list[Counted]:
        def work() -> list[Counted]:
            if usage:
                self._add_usage(*usage)
            return self._apply(changes)

        return await self._run(work)

    def _apply(self, changes: Sequence[Change]) -> list[Counted]:
        run, now = self._database.execute, time.time()
        query = "SELECT value, end FROM counters WHERE name = ?"
        names = {each.counter for change in changes for each in change.increments}
        counters = {name: Counter(*run(query, [name]).fetchone() or ()) for name in names}
        results = [apply(change, counters, now) for change in changes]
        for name, counter in counters.items():
            run("REPLACE INTO counters VALUES (?, ?, ?)", (name, counter.value, counter.end))
        return results

    def _add_usage(self, rows: UsageRows, second: int) -> None:
        run, dated = self._database.execute, min(second, int(time.time()))
        query = f"SELECT second, {_AMOUNTS} FROM totals WHERE key = ? AND model = ?"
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

    async def usage_before(self, second: int) -> UsageRows:
        query = (
            f"SELECT {_AMOUNTS} FROM history WHERE key = ? AND model = ? AND step = ?"
            " AND slot <= ? AND second < ? ORDER BY slot DESC LIMIT 1"
        )

        def work() -> UsageRows:
            run, rows = self._database.execute, {}
            for pair in run("SELECT key, model FROM totals").fetchall():
                found = (run(query, (*pair, step, second // step, second)) for step in (1, HOUR))
                rows[pair] = max(Totals(*cursor.fetchone() or ()) for cursor in found)
            return rows

        return await self._run(work)
