"""What a request replays from, and where its choices go when they end."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from tokenway.core.conversation import Json
from tokenway.pipeline.samples import Memory
from tokenway.pipeline.transcript import Transcript

if TYPE_CHECKING:
    from tokenway.gateway.prepare import Prepared

Compute = Callable[[int, Callable[[], Any]], Awaitable[Any]]
"""Runs work on so many bytes, off the event loop if that takes long."""


class Keeper(ABC):
    memory: Memory | None = None
    """None if no turn is to be replayed."""
    is_recording = False
    held_bytes = 0
    """How much of the request it keeps in memory while the engine works."""

    def start(self, request: "Prepared", arrival: float, notes: Json) -> None:  # noqa: B027
        """Called once the request has a job. It only computes, so it may run on any thread."""

    @abstractmethod
    async def keep(self, finished: Sequence[Transcript], compute: Compute) -> None:
        """Await it before the client learns that they are over: it may go elsewhere next."""

    def note_delivered(self, indices: Sequence[int]) -> None:  # noqa: B027
        """Of the choices whose ends the client has been sent."""

    def keep_aborted(self, choices: Sequence[Transcript], compute: Compute) -> None:  # noqa: B027
        """In the background, for those that were not delivered, whether or not they were kept."""
