"""Which requests were running on a replica when it was lost.

Nothing tells the request that killed a replica from those beside it. So any request may lose two,
and is then refused for a while, however often its client sends it again.

A replica that is told to stop ends its streams just as one that crashes does. So once the fleet has
recovered, a request that had been getting tokens may risk a third. Most that kill an engine do so
before their first token, and none has more than two replicas down at a time.
"""

import os
import sqlite3
import time
from pathlib import Path
from typing import NamedTuple

from tokenway.core import metrics
from tokenway.engines.base import RequestGroup
from tokenway.engines.upstream.replica import Replica

MOST_LOSSES = 2
_ONE_LOSS_SECONDS = 10
"""Equal requests notice one loss at slightly different times."""


class Record(NamedTuple):
    """A request's losses, with those of its client's earlier tries."""

    count: int = 0
    had_tokens: bool = False
    fleet: int = 0
    """How many replicas were in rotation before them."""

    def most(self, well: int) -> int:
        """How many it may have, now that so many replicas are well."""
        has_recovered = self.count >= MOST_LOSSES and self.fleet - well < MOST_LOSSES
        return MOST_LOSSES + (self.had_tokens and has_recovered)


class Losses:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        shared = os.environ.get(metrics.SHARED_DIRECTORY)  # A retry may come to another worker.
        path = Path(shared, "losses.sqlite") if shared else ":memory:"
        self._may_have_any = bool(shared)
        self._database = sqlite3.connect(path, isolation_level=None)
        self._database.executescript(
            "PRAGMA synchronous = OFF;"
            "CREATE TABLE IF NOT EXISTS losses "
            "(request BLOB, replica TEXT, time REAL, had_tokens INTEGER, fleet INTEGER);"
            "CREATE INDEX IF NOT EXISTS by_request ON losses (request);"
            "CREATE INDEX IF NOT EXISTS by_time ON losses (time);"
        )

    def close(self) -> None:
        self._database.close()

    def of(self, group: RequestGroup) -> Record:
        if not self._may_have_any:
            return Record()
        ask, since = self._database.execute, time.time() - self.seconds
        # Usually there are none at all, which spares hashing the request.
        if not ask("SELECT 1 FROM losses WHERE time > ? LIMIT 1", [since]).fetchall():
            return Record()
        ((count, had_tokens, fleet),) = ask(
            "SELECT count(*), max(had_tokens), max(fleet) FROM losses "
            "WHERE request = ? AND time > ?",
            [group.fingerprint, since],
        )
        return Record(count, bool(had_tokens), fleet or 0)

    def add(self, group: RequestGroup, replica: Replica, fleet: int, *, had_tokens: bool) -> None:
        ask, now, self._may_have_any = self._database.execute, time.time(), True
        ask("DELETE FROM losses WHERE time < ?", [now - self.seconds])
        ask(
            "INSERT INTO losses SELECT :request, :replica, :now, :had_tokens, :fleet "
            "WHERE NOT EXISTS (SELECT 1 FROM losses "
            "WHERE request = :request AND replica = :replica AND time > :same_since)",
            {
                "request": group.fingerprint,
                "replica": replica.name,
                "now": now,
                "had_tokens": had_tokens,
                "fleet": fleet,
                "same_since": max(now - _ONE_LOSS_SECONDS, replica.well_since),
            },
        )

    def withdraw(self, group: RequestGroup, replica: str, since: float) -> None:
        """For a replica that failed the request, but turned out to be well."""
        self._database.execute(
            "DELETE FROM losses WHERE request = ? AND replica = ? AND time >= ?",
            [group.fingerprint, replica, since],
        )
