"""Where the choices of one request may run, so that together they put two replicas at risk."""

from collections import Counter
from collections.abc import Sequence

from tokenway.core.errors import TokenwayError
from tokenway.engines.replicas.replica import Replica


class Placement:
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
