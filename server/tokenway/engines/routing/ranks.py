"""What a gateway knows of each rank, from what it has sent there: its cache and its work."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl

from tokenway.core.errors import TokenwayError
from tokenway.engines.control import Command
from tokenway.engines.routing.prefixes import Prefixes

_EMPTYING_ROUTES = (
    "/reset_prefix_cache",
    "/sleep",
    "/release_kv_cache_memory",
    "/finish_weight_update",
    "/update_weight_version",
)


@dataclass(eq=False)
class Rank:
    """A data-parallel rank, or an engine that has only one. Each has its own prefix cache."""

    name: bytes
    number: int | None = None
    """None leaves the choice to the engine."""
    prefixes: Prefixes = field(default_factory=Prefixes)
    prefill: int = 0
    """The prompt tokens that it still has to compute."""
    decoding: int = 0
    """The work of the replies that it has not finished, in tokens."""
    recent_prefill: int = 0


class Ranks:
    """Those of one engine."""

    def __init__(self, name: str = "") -> None:
        self._name = name
        self._known: dict[int | None, Rank] = {}
        self._numbers: Sequence[int] | None = None
        self._life: object = None
        self._current: list[Rank] = []

    def current(self, numbers: Sequence[int], life: object = None) -> list[Rank]:
        """`life` is any value that changes when the engine's caches are emptied."""
        if life != self._life:
            self._life = life
            self._forget()
        if numbers != self._numbers:
            self._numbers = numbers
            self._current = [*map(self._rank, numbers)] if len(numbers) > 1 else [self._rank(None)]
        return self._current

    def _rank(self, number: int | None) -> Rank:
        return self._known.setdefault(number, Rank(f"{self._name} {number}".encode(), number))

    def note(self, command: Command) -> None:
        query = dict(parse_qsl(command.query.lower()))
        clears = command.route == "/pause" and query.get("clear_cache") not in ("false", "0")
        if clears or command.route in _EMPTYING_ROUTES:
            self._forget()

    def _forget(self) -> None:
        for rank in self._known.values():
            rank.prefixes.clear()


class Ticket:
    """A request's part of the work of its rank, until the `with` block is left."""

    def __init__(self, rank: Rank, prefill: int = 0, decoding: int = 0) -> None:
        self.rank = rank
        self.new_prefixes: Sequence[int] = ()
        """Those that the rank is taken to have only since this request, until it has begun."""
        self._prefill, self._decoding = prefill, decoding
        rank.prefill += prefill
        rank.recent_prefill += prefill
        rank.decoding += decoding

    def begin(self) -> None:
        """Its first token has come."""
        self.rank.prefill -= self._prefill
        self._prefill, self.new_prefixes = 0, ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.rank.prefill -= self._prefill
        self.rank.decoding -= self._decoding
        if isinstance(error, TokenwayError):  # Not for a client that leaves during the prefill.
            self.rank.prefixes.discard(self.new_prefixes)
