"""How quickly a choice's tokens come."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

_GAPS_PER_RECORD = 64
"""Recording many in one go is several times cheaper than one with each token."""


class Timings(Protocol):
    def first_token(self, at: float) -> None: ...

    def between_tokens(self, gaps: Sequence[float]) -> None: ...


@dataclass(slots=True)
class Pace:
    timings: Timings
    last_arrival: float | None = None
    gaps: list[float] = field(default_factory=list)

    def note(self, tokens: int = 1) -> None:
        now, last = time.monotonic(), self.last_arrival
        self.last_arrival = now
        if last is None:
            self.timings.first_token(now)
            return
        self.gaps.append((now - last) / tokens)
        if len(self.gaps) >= _GAPS_PER_RECORD:
            self.record()

    def record(self) -> None:
        self.timings.between_tokens(self.gaps)
        self.gaps.clear()
