"""Which replica, and which of its ranks, gets a request. Gateways agree without shared state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from typing import Protocol, TypeVar

_OVERLOAD_FACTOR = 1.25
_OVERLOAD_MARGIN = 8
"""Requests; a handful more than the others costs a GPU less than a cold prefix does."""


class _Loaded(Protocol):
    name: str
    in_flight: int


R = TypeVar("R", bound=_Loaded)


def pick(replicas: Sequence[R], affinity: bytes) -> R:
    """Rendezvous hashing, skipping replicas that are far busier than the average."""
    if len(replicas) == 1:
        return replicas[0]
    average = sum(replica.in_flight for replica in replicas) / len(replicas)
    limit = max(average * _OVERLOAD_FACTOR, average + _OVERLOAD_MARGIN)
    return max(
        (replica for replica in replicas if replica.in_flight <= limit),
        key=lambda replica: blake2b(affinity + replica.name.encode(), digest_size=8).digest(),
    )


@dataclass
class _Rank:
    number: int
    name: str
    in_flight: int = 0


class Ranks:
    """Each data-parallel rank has its own prefix cache, but vLLM chooses among them by load."""

    def __init__(self) -> None:
        self._ranks: list[_Rank] = []

    def __len__(self) -> int:
        return len(self._ranks)

    def set(self, numbers: Sequence[int]) -> None:
        known = {rank.number: rank for rank in self._ranks}
        self._ranks = [known.get(number) or _Rank(number, f"rank {number}") for number in numbers]

    @contextmanager
    def place(self, affinity: bytes) -> Iterator[int | None]:
        """None leaves the choice to vLLM."""
        if len(self) < 2 or not affinity:
            yield None
            return
        rank = pick(self._ranks, affinity)
        rank.in_flight += 1
        try:
            yield rank.number
        finally:
            rank.in_flight -= 1
