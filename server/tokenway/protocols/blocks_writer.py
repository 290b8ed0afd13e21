"""For protocols whose reply is a list of blocks, each opened, extended and closed."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic_core import from_json

from tokenway.config.limits import Limits
from tokenway.core.conversation import Json
from tokenway.core.events import CallArguments, CallStart, Content, Finish, Reasoning
from tokenway.core.sampling import PackedLogprobs
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.choice import Choice, Delta
from tokenway.pipeline.job import Job, reply_bytes
from tokenway.protocols.choices_writer import id_label, logprob_entries
from tokenway.protocols.field_groups import TokenFields, TranslatedBody
from tokenway.protocols.long_json import as_array
from tokenway.protocols.writer import ReplyContext, Writer, event_frame
from tokenway.tokens.encoder import to_ids
from tokenway.tokens.vocabulary import Vocabulary

B = TypeVar("B", bound=TranslatedBody)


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
        self.may_write_much = self.tokens.is_wanted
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
        """The reply without ids, logprobs, masks and experts, as it may be stored."""

    def whole_with_tokens(self) -> Json:
        return self.whole() | self.tokens.of_prompt() | self.output_tokens()

    def output_tokens(self) -> Json:
        return self.tokens.of_output() | self.policy_fields(self.tokens.gathered)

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

    def reply(self, deltas: list[Delta]) -> Json:
        self.write(deltas[0])
        return self.whole_with_tokens()


class ReplyTokens:
    """Keeps ids and logprobs until the reply's end, which has them in the shapes of chat's."""

    def __init__(
        self, asked: TokenFields, choice: Choice, vocabulary: Vocabulary, limits: Limits
    ) -> None:
        self._wants_ids, self.wants_logprobs = asked.return_token_ids, asked.wants_logprobs
        self.is_wanted = self._wants_ids or self.wants_logprobs
        self._label = id_label if asked.return_tokens_as_token_ids else None
        self._choice = choice
        self._vocabulary = vocabulary
        self._limits = limits
        self.gathered = Delta(choice.index, [], [], PackedLogprobs())
        """All the deltas so far as one, without their events and ids."""
        self.size = 7 * len(choice.prompt_ids) * self._wants_ids
        """About the bytes that it takes as JSON."""

    def add(self, delta: Delta) -> None:
        gathered, masks = self.gathered, delta.sampling_masks
        if self.wants_logprobs or masks or delta.routed_experts is not None:
            self.size += reply_bytes(delta)
            field = "top_logprobs" if self.wants_logprobs else "max_tokens"
            check_limit(self.size, self._limits, "max_reply_bytes", field)
            gathered.logprobs.extend(delta.logprobs)
            gathered.routed_experts, gathered.experts_start = (
                delta.routed_experts,
                delta.experts_start,
            )
        if masks:
            if gathered.sampling_masks is None:  # A replica that tells none may have begun.
                earlier = len(self._choice.reader.token_ids) - len(masks)
                gathered.sampling_masks = [()] * earlier
            gathered.sampling_masks += map(to_ids, masks)

    def logprobs_at(self, positions: Sequence[int]) -> Iterable[Json]:
        """A long array can be written only once."""
        entries = PackedLogprobs(map(self.gathered.logprobs.__getitem__, positions))
        return logprob_entries(self._vocabulary, entries, self._label)

    def of_prompt(self) -> Json:
        ids = self._choice.prompt_ids
        return {"prompt_token_ids": as_array(ids)} if self._wants_ids else {}

    def of_output(self) -> Json:
        choice, fields = self._choice, dict[str, Any]()
        if self._wants_ids:
            fields["token_ids"] = as_array(choice.reader.token_ids)
            fields["weight_versions"] = choice.weight_versions
        if self.wants_logprobs:
            entries = logprob_entries(self._vocabulary, self.gathered.logprobs, self._label)
            fields["logprobs"] = {"content": entries}
        if self.is_wanted and choice.finish and choice.finish.forced:
            fields["forced_token_indices"] = choice.finish.forced
        return fields
