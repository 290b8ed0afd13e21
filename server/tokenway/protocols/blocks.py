"""For protocols whose reply is a list of blocks, each opened, extended and closed."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import TypeVar

from pydantic_core import from_json

from tokenway.core.conversation import Json
from tokenway.core.events import CallArguments, CallStart, Content, Finish, Reasoning
from tokenway.pipeline.choice import Delta
from tokenway.pipeline.job import Job
from tokenway.protocols.messages.request import MessagesBody
from tokenway.protocols.responses.request import ResponsesBody
from tokenway.protocols.token_fields import ReplyTokens
from tokenway.protocols.writer import ReplyContext, Writer, event_frame

B = TypeVar("B", bound=MessagesBody | ResponsesBody)


@dataclass(slots=True)
class Block:
    index: int
    start: Reasoning | Content | CallStart
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def values(self) -> Json | None:
        """A call's arguments, or None if the model broke them or did not get to their end."""
        try:
            values = from_json(self.text, allow_inf_nan=False)
        except ValueError:
            return None
        return values if isinstance(values, dict) else None


class BlockWriter(Writer[B]):
    """A buffered reply goes through the very same steps, and only the frames are left out."""

    def __init__(self, body: B, job: Job, context: ReplyContext) -> None:
        super().__init__(body, job, context)
        self.finish: Finish | None = None
        self.closed_blocks: list[Json] = []
        self.tokens = ReplyTokens(body, job.choices[0], self.vocabulary, context.limits)
        self.has_large_deltas = self.tokens.is_wanted
        self._block: Block | None = None
        self._frames: list[bytes] = []

    @abstractmethod
    def open(self, block: Block) -> None: ...

    @abstractmethod
    def extend(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def close(self, block: Block) -> Json:
        """Returns the block as the whole reply shows it."""

    @abstractmethod
    def whole(self) -> Json:
        """The reply without ids and logprobs."""

    def whole_with_tokens(self) -> Json:
        return self.whole() | self.tokens.of_prompt() | self.tokens.of_output()

    def size_of(self, delta: Delta) -> int:
        """The events that end a text repeat its logprobs."""
        is_in_text = self._block is not None and isinstance(self._block.start, Content)
        ends_text = is_in_text and any(not isinstance(e, Content) for e in delta.events)
        return super().size_of(delta) + self.tokens.size * bool(delta.finish or ends_text)

    def closing_size(self) -> int:
        return self.tokens.size

    def emit(self, payload: Json) -> None:
        if self.body.stream:
            self._frames.append(event_frame(payload))

    def take_frames(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def write(self, delta: Delta) -> bytes:
        self.tokens.add(delta)
        block = self._block
        for event in delta.events:
            is_new = (
                isinstance(event, CallStart)
                or block is None
                or type(event) is not type(block.start)
            )
            if is_new and not isinstance(event, CallArguments):
                if block:
                    self.closed_blocks.append(self.close(block))
                block = self._block = Block(len(self.closed_blocks), event)
                self.open(block)
            if block and not isinstance(event, CallStart):
                block.pieces.append(event.text)
                self.extend(block, event.text)
        if delta.finish:
            self.finish = delta.finish
            if block:
                self.closed_blocks.append(self.close(block))
        return self.take_frames()

    def reply(self, choices: list[Delta]) -> Json:
        self.write(choices[0])
        return self.whole_with_tokens()
