"""Whether work that an engine broke off is tried again. Nothing else decides that.

An engine makes one try for each call. It raises `Interrupted` where another try could succeed,
and it is told of the earlier failures, so that a pool can choose another replica.
"""

import asyncio

from tokenway.core.errors import (
    Aborted,
    Interrupted,
    InvalidOutput,
    Overloaded,
    Paused,
    ReplicaLost,
    TokenwayError,
)
from tokenway.engines.base import RequestGroup

_MOST_IDLE_ABORTS = 3
"""In a row without a token. An engine that is being paused aborts a generation once each time."""
_ROOM_TRIES, _ROOM_SECONDS = 60, 0.25
"""A generation that has begun waits for room on a full engine, rather than be lost."""
_PATIENT_SECONDS = 1
_MOST_SAMPLES = 3
"""Of one choice of a buffered reply, until it fits its schema."""


class Retries:
    """For one choice, or for one batch of inputs to embed."""

    def __init__(self, group: RequestGroup) -> None:
        self.group = group
        self.failures: tuple[Interrupted, ...] = ()
        """Since the last token, for the next try."""
        self._has_begun = self._has_started_over = False
        self._room_tries = self._aborts = 0
        self._samples = 1

    def note_tokens(self) -> None:
        """The try that is running has got somewhere, so its own end is not held against it."""
        self.failures, self._aborts, self._has_begun = (), -1, True

    async def wait_or_raise(
        self, error: Interrupted | Overloaded, *, obstacle: str | None = None
    ) -> None:
        """Returns when it is time to go on. `obstacle` says why the output so far could not."""
        if isinstance(error, Overloaded):
            self._room_tries += 1
            if not (self.group.is_patient or (self._has_begun and self._room_tries <= _ROOM_TRIES)):
                raise error
            await asyncio.sleep(_ROOM_SECONDS if self._has_begun else _PATIENT_SECONDS)
            self.failures = ()
            return
        if isinstance(error, Paused):  # For as long as its client waits, as behind a pool.
            await asyncio.sleep(_ROOM_SECONDS)
            return
        if obstacle:
            raise error.outcome(f"{error.message} {obstacle}") from error
        if isinstance(error, Aborted):  # A pool itself bounds how many replicas may be lost.
            self._aborts += 1
            if self._aborts > _MOST_IDLE_ABORTS:
                raise error.outcome(error.message) from error
        self.failures += (error,)

    def may_start_over(self, error: TokenwayError) -> bool:
        """Whether to throw away an output of which the client has seen nothing."""
        if isinstance(error, InvalidOutput):
            self._samples += 1
            return self._samples <= _MOST_SAMPLES
        is_lost = isinstance(error, ReplicaLost) and error.should_retry
        if not (is_lost and self.group.is_patient) or self._has_started_over:
            return False
        self.group, self.failures, self._has_started_over = self.group.sent_again(), (), True
        return True
