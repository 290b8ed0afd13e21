"""The tables of an SQLite store, and a connection to it, which other processes may have too."""

import asyncio
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from tokenway.core.errors import SetupError, StoreFailed, StoreFull
from tokenway.store.base import VERSION, Totals, check_version

P = ParamSpec("P")
T = TypeVar("T")

_BUSY_SECONDS, _MIGRATION_SECONDS = 2, 300

AMOUNTS = ", ".join(Totals._fields)
_APPLICATION_ID = int.from_bytes(b"tkwy")
_ADD_SIZE = """
    INSERT INTO shares VALUES (new.collection, new.used IS NOT NULL, new.owner, new.size)
        ON CONFLICT (collection, is_spare, owner) DO UPDATE SET size = size + new.size;
    INSERT INTO sizes VALUES (new.collection, new.used IS NOT NULL, new.size)
        ON CONFLICT (collection, is_spare) DO UPDATE SET size = size + new.size;
"""
_ITS_KIND = "collection = old.collection AND is_spare = (old.used IS NOT NULL)"
_TAKE_SIZE = f"""
    UPDATE shares SET size = size - old.size WHERE {_ITS_KIND} AND owner = old.owner;
    DELETE FROM shares WHERE {_ITS_KIND} AND size = 0;
    UPDATE sizes SET size = size - old.size WHERE {_ITS_KIND};
"""
_SCHEMA = {
    "TABLE counters": "(name TEXT PRIMARY KEY, value INTEGER, end REAL) WITHOUT ROWID",
    "TABLE holds": "(process PRIMARY KEY, amounts, end) WITHOUT ROWID",
    "TABLE totals": f"(key, model, second, {AMOUNTS}, PRIMARY KEY (key, model)) WITHOUT ROWID",
    # The totals as they were at `second`, the last change in a slot of `step` seconds.
    "TABLE history": f"""(key, model, step, slot, second, {AMOUNTS},
        PRIMARY KEY (key, model, step, slot)) WITHOUT ROWID""",
    # `used` is when a spare record was last written or renewed. It is null for any other.
    "TABLE records": "(id INTEGER PRIMARY KEY, collection, owner, name, parent, size, end, used)",
    "UNIQUE INDEX records_by_name": "ON records (collection, owner, name)",
    "INDEX records_by_use": "ON records (collection, owner, used) WHERE used IS NOT NULL",
    "INDEX records_by_end": "ON records (end)",
    "INDEX records_of_collection_by_end": "ON records (collection, end)",
    "INDEX records_in_order": "ON records (collection, id)",
    "INDEX records_of_owner_in_order": "ON records (collection, owner, id)",
    # The parts have a table of their own, so that renewing a record does not rewrite them.
    "TABLE record_parts": "(record INTEGER, name, data, PRIMARY KEY (record, name))",
    "TABLE shares": """(collection, is_spare, owner, size,
        PRIMARY KEY (collection, is_spare, owner)) WITHOUT ROWID""",
    "INDEX shares_by_size": "ON shares (collection, is_spare, size)",
    "TABLE sizes": "(collection, is_spare, size, PRIMARY KEY (collection, is_spare)) WITHOUT ROWID",
    "TRIGGER record_added": f"AFTER INSERT ON records BEGIN {_ADD_SIZE} END",
    "TRIGGER record_resized": f"AFTER UPDATE OF size ON records BEGIN {_TAKE_SIZE} {_ADD_SIZE} END",
    "TRIGGER record_removed": f"""AFTER DELETE ON records BEGIN
        DELETE FROM record_parts WHERE record = old.id; {_TAKE_SIZE}
    END""",
    # AUTOINCREMENT keeps the highest place in sqlite_sequence, also once its row is gone.
    "TABLE closings": """(place INTEGER PRIMARY KEY AUTOINCREMENT, record INTEGER UNIQUE,
        collection, owner)""",
    "INDEX closings_in_order": "ON closings (collection, place)",
    "INDEX closings_of_owner_in_order": "ON closings (collection, owner, place)",
    "TRIGGER closed_record_removed": """AFTER DELETE ON records BEGIN
        DELETE FROM closings WHERE record = old.id;
    END""",
}
_FROM_FORMAT_1 = (
    *(f"DROP TRIGGER record_{event}" for event in ("added", "resized", "removed")),
    "DROP TABLE owners",
    "DROP TABLE collections",
    "DROP INDEX records_by_owner",
    "ALTER TABLE records ADD COLUMN used",
    # Spare are the caches, and what --record all logged and nobody has annotated. They keep their
    # order, and come before all that is used from now on.
    f"""UPDATE records SET used = -1 / end WHERE collection NOT IN ('responses', 'sessions')
        OR collection = 'sessions' AND name GLOB 'conv_{"[0-9a-f]" * 24}'
        AND NOT EXISTS (SELECT 1 FROM record_parts WHERE record = records.id AND name = 'notes')""",
)
_SUM_SIZES = (
    """INSERT INTO shares SELECT collection, used IS NOT NULL, owner, sum(size)
        FROM records GROUP BY 1, 2, 3""",
    "INSERT INTO sizes SELECT collection, is_spare, sum(size) FROM shares GROUP BY 1, 2",
)


def _bring_up_to_date(database: sqlite3.Connection, where: str) -> None:
    """Call it in a transaction, so that a process which is killed leaves the old format."""
    run = database.execute
    tables = {name for (name,) in run("SELECT name FROM sqlite_master")}
    if tables and run("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise SetupError(f"{where} is another program's database.")
    (version,) = run("PRAGMA user_version").fetchone()
    if tables and version not in (1, 2):
        check_version(version, where)
        return
    from_format_1 = version == 1 and "records" in tables
    for statement in _FROM_FORMAT_1 if from_format_1 else ():
        run(statement)
    for subject, definition in _SCHEMA.items():
        kind, _, name = subject.rpartition(" ")
        run(f"CREATE {kind} IF NOT EXISTS {name} {definition}")
    for statement in _SUM_SIZES if from_format_1 else ():
        run(statement)
    run(f"PRAGMA application_id = {_APPLICATION_ID}")
    run(f"PRAGMA user_version = {VERSION}")


class Database:
    """Without a path it is in memory."""

    _connection: sqlite3.Connection

    def __init__(self, path: Path | None, forgotten_after: int | None = None) -> None:
        """Once `forgotten_after` processes have opened the files, those lose their names."""
        self._path = path
        self._forgotten_after = forgotten_after
        self._turn: int | None = None
        self._log: int | None = None
        self._opened = ExitStack()
        self._is_open = False
        # A lock that another process holds, or a slow disk, must not hold up the event loop.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._sync_thread = ThreadPoolExecutor(1, thread_name_prefix="store-sync")
        self._is_syncing = asyncio.Lock()
        self._syncs_begun = self._syncs_done = 0

    async def open(self) -> None:
        if self._is_open:
            return
        try:
            await asyncio.wrap_future(self._thread.submit(self._open))
        except (sqlite3.Error, OSError) as error:
            cause = getattr(error, "strerror", None) or error
            raise SetupError(
                f"Cannot use {self._path} as the store: {cause}. Give --store another place."
            ) from None
        self._is_open = True

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._opened.close))
        self._thread.shutdown()
        self._sync_thread.shutdown()

    async def run(
        self, work: Callable[Concatenate[sqlite3.Connection, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        """Calls `work` in one transaction."""

        def in_turn() -> T:
            with self._in_turn(_BUSY_SECONDS), self._transaction():
                return work(self._connection, *args, **kw)

        try:
            return await asyncio.wrap_future(self._thread.submit(in_turn))
        except (sqlite3.Error, OSError) as error:
            is_full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
            raise (StoreFull if is_full else StoreFailed)(f"The store failed: {error}.") from None

    async def sync(self) -> None:
        """Returns when what has been written would outlast a power cut. Callers share the work."""
        if self._log is None:
            return
        needed = self._syncs_begun + 1
        async with self._is_syncing:
            if self._syncs_done < needed:
                self._syncs_begun += 1
                try:
                    await asyncio.wrap_future(self._sync_thread.submit(os.fsync, self._log))
                except OSError as error:
                    raise StoreFailed(f"The store failed: {error.strerror}.") from None
                self._syncs_done = self._syncs_begun

    def _open(self) -> None:
        if path := self._path:
            if not path.exists():
                path.touch(0o600)  # It will hold users' text. SQLite's own files copy the mode.
            self._turn = self._descriptor("-lock", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        with self._in_turn(_MIGRATION_SECONDS):
            self._connection = sqlite3.connect(
                path or ":memory:", _BUSY_SECONDS, isolation_level=None
            )
            self._opened.callback(self._connection.close)
            with self._transaction():
                _bring_up_to_date(self._connection, str(path))
            (mode,) = self._connection.execute("PRAGMA journal_mode = WAL").fetchone()
            if mode == "wal":
                self._connection.execute("PRAGMA synchronous = NORMAL")  # `sync` does the rest.
                with self._transaction():  # This makes the log's file.
                    pass
                if self._forgotten_after:
                    self._forget_when_all_are_in()
                else:
                    self._log = self._descriptor("-wal", os.O_RDONLY)

    def _descriptor(self, suffix: str, flags: int) -> int:
        """Of a file beside the database. SQLite looks for those where a link leads."""
        number = os.open(f"{os.path.realpath(self._path or '')}{suffix}", flags, 0o600)
        self._opened.callback(os.close, number)
        return number

    def _forget_when_all_are_in(self) -> None:
        """The files then end with the processes, even if those are killed."""
        assert self._turn is not None
        os.write(self._turn, b".")
        if os.fstat(self._turn).st_size == self._forgotten_after:
            for suffix in ("", "-wal", "-shm", "-lock"):
                Path(f"{self._path}{suffix}").unlink()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _in_turn(self, seconds: float) -> Iterator[None]:
        """SQLite's own lock leaves out the checkpoint that can follow a commit.

        Before 3.51.3, a write by another process just then can corrupt the database:
        https://sqlite.org/wal.html#walresetbug
        """
        if self._turn is None:
            yield
            return
        deadline = time.monotonic() + seconds
        while True:
            try:
                fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError("another process keeps it locked") from None
                time.sleep(0.001)
        try:
            yield
        finally:
            fcntl.flock(self._turn, fcntl.LOCK_UN)
