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
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenway.core import metrics
from tokenway.core.errors import TokenwayError
from tokenway.engines.base import RequestGroup
from tokenway.engines.replicas.replica import Replica

MOST_LOSSES = 2
_ONE_LOSS_SECONDS = 10
"""Equal requests notice one loss at slightly different times."""


class Loss(NamedTuple):
    replica: str
    time: float
    had_tokens: bool
    fleet: int
    """How many replicas were in rotation before it."""


def most_losses(losses: Sequence[Loss], in_rotation: Sequence[Replica]) -> int:
    """How many a request may have, that has had these."""
    if len(losses) < MOST_LOSSES or not any(loss.had_tokens for loss in losses):
        return MOST_LOSSES
    # This worker may not have noticed yet what another has lost.
    lost_at = {loss.replica: loss.time for loss in losses}
    well = sum(replica.checked_at > lost_at.get(replica.name, 0) for replica in in_rotation)
    missing = max(loss.fleet for loss in losses) - well
    return MOST_LOSSES + (missing < MOST_LOSSES)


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

    def of(self, group: RequestGroup) -> list[Loss]:
        """Those of its client's earlier tries too, the latest last."""
        if not self._may_have_any:
            return []
        ask, since = self._database.execute, time.time() - self.seconds
        # Usually there are none at all, which spares hashing the request.
        if not ask("SELECT 1 FROM losses WHERE time > ? LIMIT 1", [since]).fetchall():
            return []
        rows = ask(
            "SELECT replica, time, had_tokens, fleet FROM losses "
            "WHERE request = ? AND time > ? ORDER BY time",
            [group.fingerprint, since],
        )
        return [Loss(*row) for row in rows]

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


class Placement:
    """Where the choices of one request may run, so that together they risk two replicas."""

    def __init__(self) -> None:
        self.running: Counter[str] = Counter()
        self.failed: set[str] = set()
        self.error: TokenwayError | None = None
        """What to tell the client about the latest failure, if the request cannot go on."""

    def allowed(self, replicas: Sequence[Replica], losses: int, most: int) -> list[Replica]:
        """`losses` also counts those of the client's earlier tries."""
        in_use = {name for name, count in self.running.items() if count} - self.failed
        has_room = max(losses, len(self.failed)) + len(in_use) < most
        return [r for r in replicas if r.name in in_use or (has_room and r.name not in self.failed)]

    def preferred(self, replicas: Sequence[Replica]) -> Sequence[Replica]:
        """Staying together leaves the second replica for a failover, and shares the prefix."""
        together = [replica for replica in replicas if self.running[replica.name]]
        trusted = [replica for replica in replicas if not replica.suspected.is_set()]
        return together or trusted or replicas
