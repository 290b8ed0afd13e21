"""One process's connection to an SQLite database, which other processes may have open too."""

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
from tokenway.store.sqlite_schema import bring_up_to_date

P = ParamSpec("P")
T = TypeVar("T")

_BUSY_SECONDS, _MIGRATION_SECONDS = 2, 300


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
                bring_up_to_date(self._connection, str(path))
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
