"""Keeps a conversation on one data-parallel rank, since each has a prefix cache of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tokenway.engines.upstream.routing import pick


@dataclass
class _Rank:
    name: str
    in_flight: int = 0


class Ranks:
    """They are chosen as replicas are, so workers agree, and a crowded rank is passed over."""

    def __init__(self, parallel_config: Any) -> None:
        count = parallel_config.data_parallel_size
        if parallel_config.local_engines_only:  # A load balancer in front chooses the host.
            count = parallel_config.data_parallel_size_local
        self._ranks = [_Rank(str(number)) for number in range(count)]

    @contextmanager
    def place(self, affinity: bytes) -> Iterator[int | None]:
        """The rank for a request, for as long as it runs. None leaves the choice to vLLM."""
        if len(self._ranks) < 2 or not affinity:
            yield None
            return
        rank = pick(self._ranks, affinity)
        rank.in_flight += 1
        try:
            yield int(rank.name)
        finally:
            rank.in_flight -= 1
