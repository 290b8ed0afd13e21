"""Which requests were running on a replica when it was lost.

Nothing tells the request that killed a replica from those beside it. So any request may lose two,
and is then refused for a while, however often its client sends it again.

A replica that is told to stop ends its streams just as one that crashes does. But a request that
kills does so the same way each time, while a drain meets it anywhere. So after two losses that
look like drains, it has one more try, on a replica that has come back: never on one that stayed up.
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
_SAME_PLACE = 4
"""Tokens. The last few before a crash may or may not arrive."""


class Progress(NamedTuple):
    """Of the try that failed."""

    prompt_tokens: int = 0
    tokens: int = 0


class Loss(NamedTuple):
    replica: str
    time: float
    fleet: int
    """How many replicas were in rotation before it."""
    prompt_tokens: int
    tokens: int


def _look_like_drains(first: Loss, second: Loss) -> bool:
    """Not if one came before any token, or both after as many, or both at one place in the text."""
    apart = second.prompt_tokens + second.tokens - first.prompt_tokens - first.tokens
    counts = {first.tokens, second.tokens}
    return 0 not in counts and len(counts) == 2 and abs(apart) > _SAME_PLACE


def _come_back(losses: Sequence[Loss], in_rotation: Sequence[Replica]) -> list[Replica]:
    """The replicas that were lost and are well again, or else those that have replaced them."""
    # This worker may not have noticed yet what another has lost.
    lost_at = {loss.replica: loss.time for loss in losses}
    well = [r for r in in_rotation if r.checked_at > lost_at.get(r.name, 0)]
    if max(loss.fleet for loss in losses) - len(well) >= MOST_LOSSES:
        return []
    same = [replica for replica in well if replica.name in lost_at]
    return same or [replica for replica in well if replica.well_since > losses[0].time]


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
            "(request BLOB, replica TEXT, time REAL, fleet INT, prompt_tokens INT, tokens INT);"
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
            "SELECT replica, time, fleet, prompt_tokens, tokens FROM losses "
            "WHERE request = ? AND time > ? ORDER BY time",
            [group.fingerprint, since],
        )
        return [Loss(*row) for row in rows]

    def add(self, group: RequestGroup, replica: Replica, fleet: int, progress: Progress) -> None:
        """Of the choices that notice one loss, the one with the fewest tokens is noted."""
        ask, now, self._may_have_any = self._database.execute, time.time(), True
        ask("DELETE FROM losses WHERE time < ?", [now - self.seconds])
        same = "request = :request AND replica = :replica AND time > :same_since"
        values = progress._asdict() | {
            "request": group.fingerprint,
            "replica": replica.name,
            "now": now,
            "fleet": fleet,
            "same_since": max(now - _ONE_LOSS_SECONDS, replica.well_since),
        }
        ask(
            "INSERT INTO losses SELECT :request, :replica, :now, :fleet, :prompt_tokens, :tokens "
            f"WHERE NOT EXISTS (SELECT 1 FROM losses WHERE {same})",
            values,
        )
        ask(
            "UPDATE losses SET prompt_tokens = :prompt_tokens, tokens = :tokens "
            f"WHERE {same} AND tokens > :tokens",
            values,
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
        self._last_chance: str | None = None

    def allowed(self, in_rotation: Sequence[Replica], losses: Sequence[Loss]) -> set[str]:
        """By name. `losses` also has those of the client's earlier tries."""
        if len(losses) >= MOST_LOSSES:
            return self._after_two(in_rotation, losses)
        in_use = {name for name, count in self.running.items() if count} - self.failed
        has_room = max(len(losses), len(self.failed)) + len(in_use) < MOST_LOSSES
        return {replica.name for replica in in_rotation} - self.failed if has_room else in_use

    def _after_two(self, in_rotation: Sequence[Replica], losses: Sequence[Loss]) -> set[str]:
        if len(losses) > MOST_LOSSES or not _look_like_drains(*losses):
            return set()
        back = _come_back(losses, in_rotation)
        if back and not self._last_chance:  # The same one for tries that overlap.
            self._last_chance = min(back, key=lambda replica: replica.well_since).name
            self.failed.discard(self._last_chance)
        return {replica.name for replica in back if replica.name == self._last_chance} - self.failed
