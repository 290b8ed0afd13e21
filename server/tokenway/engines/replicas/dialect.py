"""What a pool needs of one kind of server. A further engine is one subclass, in `DIALECTS`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, NamedTuple

from tokenway.core.conversation import Json
from tokenway.core.errors import Aborted, Interrupted
from tokenway.engines.base import EngineRequest, PoolingRequest, Vector
from tokenway.engines.control import Command
from tokenway.engines.inbox import Inbox
from tokenway.engines.replicas.http import HttpClient, NotConnected
from tokenway.engines.replicas.identity import Served
from tokenway.formats.model_format import ModelFormat

BAD_KEY = "The replica refuses the gateway's key. Set --upstream-api-key."
BROKEN = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, EOFError)
"""What a failed connection raises, or a reply of another shape than the dialect's."""
EngineState = Literal["at work", "paused", "silent", "unknown"]


class NotReached(Interrupted):
    """The request never got to the replica's engine, so it cannot have harmed it."""


class Misinformed(Aborted):
    """The replica has become another engine since it was looked at. It may be asked again."""


class ErrorReply(Interrupted):
    """The replica reported an error, which may be the request's alone."""


class ImpossibleIds(Interrupted):
    def __init__(self) -> None:
        super().__init__("A replica sent token ids that the model does not have.")


def broken(error: Exception) -> Interrupted:
    if isinstance(error, NotConnected):
        return NotReached(f"A replica cannot be reached ({type(error.__cause__).__name__}).")
    return Interrupted(f"A replica failed ({type(error).__name__}).")


class Description(NamedTuple):
    served: Served
    context_length: int | None
    adapters: dict[str, str]
    """The name and the path of each."""


class Dialect(ABC):
    """Speaks to one replica. It neither retries nor judges the replica's health."""

    owners: tuple[str, ...]
    """What such a server gives as `owned_by` in /v1/models."""

    def __init__(
        self, http: HttpClient, model_format: ModelFormat, on_token: Callable[[], None]
    ) -> None:
        self.http = http
        self.model_format = model_format
        self.on_token = on_token

    @property
    def ranks(self) -> Sequence[int]:
        """The data-parallel ranks, each with its own cache. Empty if the server is to choose."""
        return ()

    @abstractmethod
    async def describe(self, cards: Sequence[Json]) -> Description:
        """`cards` are those of its /v1/models."""

    @abstractmethod
    async def tokenize(self, text: str) -> list[int] | None:
        """Without special tokens. None if the server cannot."""

    @abstractmethod
    async def engine_state(self, seconds: float) -> EngineState:
        """Asked when a probe gets no token. It is "silent" if the engine takes longer."""

    @abstractmethod
    def stream(
        self, request: EngineRequest, rank: int | None = None
    ) -> AbstractAsyncContextManager[Inbox]:
        """Leaving it aborts the generation. Without a `rank`, the server chooses one."""

    async def wind_up(self, request: EngineRequest) -> bool:
        """As `Engine.wind_up`."""
        return False

    @abstractmethod
    async def pool(self, request: PoolingRequest) -> list[Vector]: ...

    @abstractmethod
    async def send(self, command: Command) -> Any:
        """As `control.Send`. Another engine than vLLM translates the command and the reply."""

    async def learn(self, seconds: float) -> None:  # noqa: B027
        """Finds out how its engine was started. It runs in the background, after each check."""

    def doubt(self, *, is_gone: bool) -> None:  # noqa: B027
        """What was learnt may no longer hold. A replica that `is_gone` may come back otherwise."""
