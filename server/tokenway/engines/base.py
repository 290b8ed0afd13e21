"""What every engine is."""

import secrets
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenway.config.settings import PipelineSettings
from tokenway.core.conversation import Image, Json
from tokenway.core.errors import Interrupted, InvalidRequest, Unavailable
from tokenway.core.grammar import Grammar
from tokenway.core.sampling import Experts, Logprob, Sampling, SamplingMask
from tokenway.engines.control import Command
from tokenway.formats.model_format import ModelFormat
from tokenway.tokens.encoder import Ids


class RequestGroup:
    """Stands for a client's request in all its engine requests: choices and continuations."""

    def __init__(self, describe: Callable[[], bytes] = secrets.token_bytes) -> None:
        self._describe = describe
        self.replicas: list[str] = []
        """Those that it was sent to, in order."""
        self.is_patient = False
        """Whether it waits for a full engine, and starts over what cannot be continued."""

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal for a request and its retries."""
        return self._describe()

    def sent_again(self) -> "RequestGroup":
        """As if its client had retried."""
        return copy(self)


class Affinity(NamedTuple):
    """What routing cannot read from a prompt's ids. Every gateway finds the same."""

    conversation: bytes = b""
    """Equal for the turns of one conversation."""
    is_named: bool = False
    """Whether the client gave that, as `prompt_cache_key`."""
    turn: bytes = b""
    """Empty for a raw prompt, which does not show its turns."""
    last_turn: bytes = b""
    """The `turn` of the request before. Empty for the first."""
    images: bytes = b""
    """Their digest, since all images have the same placeholder."""


Shortcut = Callable[[int], bool]
"""Takes a step of one token and nothing else, if that is quick. Returns whether it did."""


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One sequence. Its sampling values are complete: an engine adds no defaults."""

    id: str
    prompt: Ids
    sampling: Sampling
    grammar: Grammar | None = None
    images: Sequence[Image] = ()
    """As `data:` URLs, one for each placeholder in the prompt."""
    cache_salt: str | None = None
    priority: int = 0
    affinity: Affinity = Affinity()  # noqa: RUF009
    is_watched: bool = True
    """If false, nobody needs the tokens between the first and the last as they come."""
    failures: Sequence[Interrupted] = ()
    """Those of the earlier tries, since the last token."""
    group: RequestGroup = field(default_factory=RequestGroup)
    adapter: str | None = None
    """One of the engine's `adapters`."""
    find_shortcut: Callable[[], Shortcut | None] = lambda: None
    """An engine need not use it. What it finds holds until the engine next yields a step."""


@dataclass(frozen=True, slots=True)
class PoolingInput:
    """A text to embed, or a query and a document to score."""

    ids: Ids
    second_start: int | None = None
    """Where the ids begin that have the token type 1."""
    texts: tuple[str, str] | None = None
    """The pair, for an engine that `takes_pairs_as_text`."""


@dataclass(frozen=True, slots=True)
class PoolingRequest:
    id: str
    inputs: Sequence[PoolingInput]
    cache_salt: str | None = None
    priority: int = 0
    group: RequestGroup = field(default_factory=RequestGroup)
    adapter: str | None = None
    dimensions: int | None = None
    """An engine shortens the embeddings to this, refuses with `InvalidRequest`, or ignores it."""
    failures: Sequence[Interrupted] = ()


Vector = NDArray[np.float32]
"""An embedding, or a score as its one element."""


class WeightSpan(NamedTuple):
    """The tokens from `start` to before `end` were sampled from this version of the weights."""

    version: str
    start: int
    end: int = sys.maxsize
    """By default, the span goes on until a later report says otherwise."""


@dataclass(slots=True)
class Step:
    """The tokens generated since the last step, a stop token included."""

    token_ids: Sequence[int]
    logprobs: Sequence[Logprob] | None = None
    finish: Literal["stop", "length"] | None = None
    cached_tokens: int | None = None
    prompt_tokens: int | None = None
    """Where it differs from the number of ids sent, as it does with images."""
    prompt_logprobs: Sequence[Logprob] | None = None
    """For every prompt token but the first."""
    prompt_ids: Ids | None = None
    """Those that the model got, from an engine that has expanded images and can tell."""
    logprobs_mode: str | None = None
    """As vLLM names it, such as `raw_logprobs`. It comes with the first logprobs, if known."""
    weight_versions: Sequence[WeightSpan] | None = None
    """Over the tokens of the engine request so far, if known. Each report replaces the last."""
    sampling_masks: Sequence[SamplingMask] | None = None
    """One for each token."""
    routed_experts: Sequence[Experts] | None = None
    """Runs of further rows, from `routed_experts_prompt_start` on. Empty if they come later."""

    def extend(self, later: "Step") -> None:
        """For the steps of the built-in engines, whose sequences can be added."""
        self.token_ids += later.token_ids  # type: ignore[operator]
        if later.logprobs:
            self.logprobs = self.logprobs + later.logprobs if self.logprobs else later.logprobs  # type: ignore[operator]
        self.finish = later.finish
        self.cached_tokens = later.cached_tokens or self.cached_tokens
        self.prompt_tokens = later.prompt_tokens or self.prompt_tokens
        self.logprobs_mode = later.logprobs_mode or self.logprobs_mode
        self.weight_versions = later.weight_versions or self.weight_versions
        if later.sampling_masks:
            self.sampling_masks = [*(self.sampling_masks or ()), *later.sampling_masks]
        if later.routed_experts is not None:
            self.routed_experts = (*(self.routed_experts or ()), *later.routed_experts)
        if later.prompt_logprobs is not None:
            self.prompt_logprobs = later.prompt_logprobs


class ReplicaState(NamedTuple):
    name: str
    problem: str | None
    """Why it gets no new request, if it does not."""
    is_paused: bool
    weight_version: str | None


class Engine(ABC):
    takes_images = False
    takes_adapters = False
    """Whether it loads those of `--lora-modules`."""
    takes_pairs_as_text = False
    is_controlled = False
    """Set before `start`, on a server with `--engine-control`."""

    def __init__(self, settings: PipelineSettings, model_format: ModelFormat) -> None:
        self.settings = settings
        self.model_format = model_format
        self.context_length = settings.max_model_len or model_format.context_length

    async def start(self) -> None:  # noqa: B027
        """Loads the weights, or finds the replicas."""

    async def wait_until_known(self) -> None:  # noqa: B027
        """Returns when `problem` can be trusted, where `start` does not wait that long."""

    async def close(self) -> None:  # noqa: B027
        """Releases what `start` took. It is also called after a `start` that raised."""

    @property
    def adapters(self) -> Mapping[str, str]:
        """The names of the LoRA adapters that it serves, each with its path."""
        return {adapter.name: adapter.path for adapter in self.settings.lora_modules}

    def problem(self) -> str | None:
        """Why requests cannot be served just now, if they cannot."""
        return None

    def replicas(self) -> Sequence[ReplicaState]:
        """Those of `--upstream`, as this process last saw them."""
        return ()

    async def holds_requests(self) -> bool:
        """Whether it is paused or asleep, so that requests wait."""
        return False

    @property
    def alive(self) -> bool:
        """False if only a restart can help. The server exits when that holds for all engines."""
        return self.problem() is None

    def shortfalls(self, sampling: Sampling, *, has_grammar: bool) -> dict[str, str]:
        """The fields that it may serve otherwise than vLLM does, each with a sentence on how."""
        return {}

    @abstractmethod
    def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        """Ends with a step that has `finish`, or raises. Closing it aborts the generation.

        It makes one try. After `Interrupted`, `pipeline/retries.py` decides whether to go on.
        """

    async def wind_up(self, request: EngineRequest) -> bool:
        """For a generation of which no more tokens are needed, before it is closed.

        True says that its steps will now end soon, with reports that only come at the end.
        """
        return False

    async def pool(self, request: PoolingRequest) -> Sequence[Vector]:
        """One vector for each input, if the model's purpose is to embed or to rank."""
        raise Unavailable("This engine can neither embed nor rank.")

    async def control(self, command: Command) -> Any:
        """Returns what vLLM's route would: JSON, text or None."""
        raise InvalidRequest(f"This engine has nothing like vLLM's {command.route}.")

    async def load_weights(self, path: str, version: str) -> Json:
        """It cuts no generation, and leaves no old prefix cached. Returns more for the reply."""
        raise InvalidRequest("This engine cannot load other weights.")


class NoEngine(Engine):
    takes_adapters = takes_images = True

    def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        raise Unavailable("This server only renders and tokenises: it runs with --engine none.")
