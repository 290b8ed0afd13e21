"""Which requests were running on a replica when it was lost.

Nothing tells the request that killed a replica from those beside it. So any request may lose two,
and is then refused for a while, however often its client sends it again.
"""

import os
import sqlite3
import time
from pathlib import Path

from tokenway.core import metrics
from tokenway.engines.base import RequestGroup

MOST_LOSSES = 2
_ONE_LOSS_SECONDS = 10
"""Equal requests notice one loss at slightly different times. No replica restarts so quickly."""


class Losses:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        shared = os.environ.get(metrics.SHARED_DIRECTORY)  # A retry may come to another worker.
        path = Path(shared, "losses.sqlite") if shared else ":memory:"
        self._may_have_any = bool(shared)
        self._database = sqlite3.connect(path, isolation_level=None)
        self._database.executescript(
            "PRAGMA synchronous = OFF;"
            "CREATE TABLE IF NOT EXISTS losses (request BLOB, replica TEXT, time REAL);"
            "CREATE INDEX IF NOT EXISTS by_request ON losses (request);"
            "CREATE INDEX IF NOT EXISTS by_time ON losses (time);"
        )

    def close(self) -> None:
        self._database.close()

    def count(self, group: RequestGroup) -> int:
        if not self._may_have_any:
            return 0
        ask, since = self._database.execute, time.time() - self.seconds
        # Usually there are none at all, which spares hashing the request.
        if not ask("SELECT 1 FROM losses WHERE time > ? LIMIT 1", [since]).fetchall():
            return 0
        query = "SELECT count(*) FROM losses WHERE request = ? AND time > ?"
        return int(ask(query, [group.fingerprint, since]).fetchall()[0][0])

    def add(self, group: RequestGroup, replica: str) -> None:
        ask, now, self._may_have_any = self._database.execute, time.time(), True
        ask("DELETE FROM losses WHERE time < ?", [now - self.seconds])
        ask(
            "INSERT INTO losses SELECT :request, :replica, :now WHERE NOT EXISTS (SELECT 1 FROM "
            "losses WHERE request = :request AND replica = :replica AND time > :now - :apart)",
            {
                "request": group.fingerprint,
                "replica": replica,
                "now": now,
                "apart": _ONE_LOSS_SECONDS,
            },
        )

    def withdraw(self, group: RequestGroup, replica: str, since: float) -> None:
        """For a replica that failed the request, but turned out to be well."""
        self._database.execute(
            "DELETE FROM losses WHERE request = ? AND replica = ? AND time >= ?",
            [group.fingerprint, replica, since],
        )
