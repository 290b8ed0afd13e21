"""What every protocol's writer is, and the pieces that they share."""

import io
import time
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tokenway.config.limits import Limits
from tokenway.config.settings import Truncation
from tokenway.core.conversation import Json
from tokenway.core.errors import TokenwayError
from tokenway.core.events import TextKind
from tokenway.pipeline.choice import Delta
from tokenway.pipeline.job import Job, reply_bytes
from tokenway.protocols.fields import GenerationBody
from tokenway.protocols.long_json import as_array, dumps
from tokenway.tokens.vocabulary import Vocabulary

B = TypeVar("B", bound=GenerationBody)
TextWriter = Callable[[str], bytes]
FEW_ALTERNATIVES = 20
"""With more, as --max-logprobs may allow, a token's logprobs are not written on the event loop."""
_OPENAI_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def data_frame(payload: Any) -> bytes:
    return b"data: " + dumps(payload) + b"\n\n"


def event_frame(payload: Json) -> bytes:
    return f"event: {payload['type']}\n".encode() + data_frame(payload)


def openai_error(error: TokenwayError) -> Json:
    general = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _OPENAI_ERROR_TYPES.get(error.status, general)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


class ReplyContext(NamedTuple):
    """What a reply needs to know of the model that is served."""

    model_name: str
    vocabulary: Vocabulary
    limits: Limits
    replays: bool
    always_streams_usage: bool
    truncation: Truncation
    is_open_responses: bool


class Writer(ABC, Generic[B]):
    """Turns a job's deltas into server-sent events, or its whole choices into one reply."""

    may_write_much = False
    """Whether the request asks for what can make a single event of a stream large."""
    shows_tokens = False
    """Whether it needs each delta's ids, without having large deltas."""

    def __init__(self, body: B, job: Job, context: ReplyContext) -> None:
        self.body = body
        self.job = job
        self.context = context
        self.model_name = context.model_name
        self.vocabulary = context.vocabulary
        self.created = int(time.time())

    @property
    def has_large_deltas(self) -> bool:
        """Whether the next event of a stream can be too large to write on the event loop."""
        choices = self.job.choices
        return self.may_write_much or any(c.finish and c.policy.tells_experts for c in choices)

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def write(self, delta: Delta) -> bytes: ...

    def text_writer(self, index: int, kind: TextKind) -> TextWriter:
        """It does what `write` does for a delta of one such event."""
        return lambda text: self.write(Delta(index, [kind(text)], [], []))

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def heartbeat(self) -> bytes:
        """An event, not a comment: clients' idle timers count only what they can parse."""

    @abstractmethod
    def failure(self, error: TokenwayError) -> bytes: ...

    @abstractmethod
    def reply(self, deltas: list[Delta]) -> Json:
        """Each delta holds all of one choice."""

    def size_of(self, delta: Delta) -> int:
        """About the bytes that writing it makes."""
        return reply_bytes(delta)

    def closing_size(self) -> int:
        """About the bytes of `closing`, where they can be many."""
        return 0

    def policy_fields(self, delta: Delta) -> Json:
        """How its tokens were sampled, in vLLM's fields, as far as the engine tells."""
        fields: Json = {}
        if delta.sampling_masks is not None:
            self.may_write_much = True
            fields["sampling_mask"] = as_array(delta.sampling_masks, list)
        if delta.routed_experts is not None:
            np.save(file := io.BytesIO(), delta.routed_experts, allow_pickle=False)
            fields["routed_experts"] = b64encode(file.getbuffer()).decode()
            if delta.experts_start != (self.body.routed_experts_prompt_start or 0):
                fields["routed_experts_prompt_start"] = delta.experts_start
        return fields

    def prompt_notes(self) -> dict[str, int]:
        """What the gateway did to the prompt, for the usage and for headers."""
        prompts = self.job.prompts
        notes = {}
        if truncated := sum(prompt.truncated_tokens for prompt in prompts):
            notes["truncated_tokens"] = truncated
        if self.context.replays and prompts[0].conversation:
            notes["replayed_tokens"] = prompts[0].replayed_tokens
        if prompts[0].diverged_at is not None:
            notes["replay_diverged_at"] = prompts[0].diverged_at
        return notes
