"""What a pool needs of one kind of server. A further engine is one subclass, in `DIALECTS`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Literal, NamedTuple, Protocol

from tokenway.config.settings import PipelineSettings
from tokenway.core.conversation import Json
from tokenway.core.errors import Aborted, Interrupted, InvalidRequest, TokenwayError
from tokenway.core.sampling import Sampling
from tokenway.engines.base import EngineRequest, PoolingRequest, Vector
from tokenway.engines.control import Command
from tokenway.engines.inbox import Inbox
from tokenway.engines.replicas.http import Body, HttpClient, NotConnected, Reply, Socket
from tokenway.engines.replicas.identity import Served
from tokenway.formats.model_format import ModelFormat

BAD_KEY = "The replica refuses the gateway's key. Set --upstream-api-key."
BROKEN = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, EOFError)
"""What a failed connection raises, or a reply of another shape than the dialect's."""
FRESH_SECONDS = 60
"""For which what was learnt holds. A proxy can put another engine behind an address unseen."""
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


def adapters_in(cards: Sequence[Json]) -> dict[str, str]:
    return {str(c["id"]): str(c.get("root") or c["id"]) for c in cards if c.get("parent")}


class EventReader(Protocol):
    """Puts the steps of a reply's events into an `Inbox`. None of its methods raises."""

    def feed(self, data: bytes) -> None: ...

    def end(self) -> None: ...

    def fail(self, error: TokenwayError) -> None: ...


class Dialect(ABC):
    """Speaks to one replica. It neither retries nor judges the replica's health."""

    owners: tuple[str, ...]
    """What such a server gives as `owned_by` in /v1/models."""

    def __init__(
        self,
        http: HttpClient,
        settings: PipelineSettings,
        model_format: ModelFormat,
        on_token: Callable[[], None],
    ) -> None:
        self.http = http
        self.settings = settings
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

    async def _open(
        self,
        route: str,
        body: Body,
        reader: EventReader,
        to_error: Callable[[Reply], TokenwayError],
        headers: str = "",
    ) -> Socket:
        def end(outcome: Reply | OSError) -> None:
            if isinstance(outcome, OSError):
                reader.fail(broken(outcome))
            elif outcome.status != 200:
                reader.fail(to_error(outcome))
            else:
                reader.end()

        try:
            return await self.http.send(route, body, end, reader.feed, headers)
        except OSError as error:
            raise broken(error) from error

    @contextmanager
    def _reading(self, socket: Socket, inbox: Inbox) -> Iterator[None]:
        inbox.on_backlog = socket.hold
        try:
            yield
        finally:
            inbox.on_backlog = None
            self.http.release(socket)

    def refusal(self, request: EngineRequest) -> InvalidRequest | None:
        """Why it cannot serve a request that another kind of replica could."""
        return None

    def shortfalls(self, sampling: Sampling, *, has_grammar: bool) -> dict[str, str]:
        """As `Engine.shortfalls`."""
        return {}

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
