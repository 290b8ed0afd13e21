"""Which replica gets a request. No state is kept, so any number of gateways agree."""

from collections.abc import Sequence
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
