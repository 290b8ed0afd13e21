"""What is remembered of a sampled turn, and how it is known again when a client sends it back.

A turn's key is made of the history before it, its content and its calls. Several samples can have
one key, since clients drop reasoning and since different ids can spell one text.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from tokenway.core.conversation import Conversation, Image, Message, ToolCall
from tokenway.core.events import Answer
from tokenway.core.sampling import Span
from tokenway.templates.history import lift_inline_thought
from tokenway.tokens.encoder import Ids
from tokenway.tokens.vocabulary import Vocabulary

_to_json = json.JSONEncoder(sort_keys=True).encode
_TOKENS_COMPARED = 2000


def digest(*values: Any) -> str:
    return digest_bytes(_to_json(values).encode())


def digest_bytes(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def checksum(data: memoryview | Ids) -> str:
    """For whole prompts, as it is far quicker. It only tells apart those of one history's key."""
    return xxh3_128_hexdigest(data)


def fingerprint(vocabulary: Vocabulary) -> str:
    """Ids outlast the process, and a model's name can pass to another tokenizer."""
    if fingerprint not in vocabulary.derived:
        size, controls = vocabulary.size, sorted(vocabulary.controls.items())
        spread = range(0, size, 1 + size // _TOKENS_COMPARED)
        tokens = list(map(vocabulary.tokenizer.id_to_token, spread))
        vocabulary.derived[fingerprint] = digest(size, tokens, controls)
    return str(vocabulary.derived[fingerprint])


def message_digest(message: Message) -> str:
    """Leaves out what clients change without meaning to: reasoning, spacing and call ids."""
    if (known := message.derived.get(message_digest)) is None:
        known = message.derived[message_digest] = _message_digest(message)
    return str(known)


def _message_digest(message: Message) -> str:
    if message.role != "assistant":
        parts = [[part.url] if isinstance(part, Image) else part for part in message.parts]
        return digest(message.role, parts)
    calls = [(call.name, call.values) for call in message.calls]
    return digest("assistant", lift_inline_thought(message).text("").strip(), calls)


def answer_digest(answer: Answer) -> str:
    calls = tuple(ToolCall.parse(c.id, c.name, c.arguments) for c in answer.tool_calls)
    return message_digest(Message("assistant", (answer.content or "",), calls=calls))


def reasoning_digest(reasoning: str | None) -> str:
    return digest(text) if (text := (reasoning or "").strip()) else ""


def next_key(key: str, message: str) -> str:
    return digest_bytes((key + message).encode())


class SentTurn(NamedTuple):
    """An assistant's message in a request."""

    position: int
    key: str
    reasoning: str
    call_ids: frozenset[str]

    def may_be(self, reasoning: str) -> bool:
        """Reasoning may be left out, but not changed."""
        return self.reasoning in ("", reasoning)


class History(NamedTuple):
    key: str
    turns: list[SentTurn]


def history_of(conversation: Conversation, owner: str) -> History:
    tools = [tool.definition for tool in conversation.tools]
    key = digest(owner, tools, conversation.thinking, conversation.effort, conversation.options)
    finished, turns = len(conversation.messages) - conversation.continue_final_message, []
    for position, message in enumerate(conversation.messages):
        before, turn = message.derived.get(SentTurn, (None, None))
        if before != key:
            turn = _sent(message, position, key)
            message.derived[SentTurn] = (key, turn)
        key = turn.key
        if message.role == "assistant" and position < finished:
            turns.append(turn)
    return History(key, turns)


def _sent(message: Message, position: int, before: str) -> SentTurn:
    return SentTurn(
        position,
        next_key(before, message_digest(message)),
        reasoning_digest(lift_inline_thought(message).reasoning),
        frozenset(call.id for call in message.calls),
    )


class Link(NamedTuple):
    """The last sample that a prompt replays, and where the prompt has its output."""

    name: str
    span: Span
    length: int
    """That of the sample's ids, with which the prompt begins."""


class Origin(NamedTuple):
    """How a prompt came about."""

    history: str
    position: int
    head_length: int
    head: str
    opener: str
    """The prompt's text is its head, of which this has the checksum, and the opener."""
    link: Link | None = None
    follows_template: bool = True


class Sample(NamedTuple):
    key: str
    name: str
    """Equal for equal ids under one key."""
    origin: Origin
    has_thought: bool
    reasoning: str
    written_ids: tuple[str | None, ...]
    call_ids: frozenset[str]
    length: int
    """That of its output, without the stop token."""
    stop_id: int | None


class Memory(ABC):
    """The samples that a request may replay."""

    keeps_stop_tokens = False
    """Whether an append-only prompt keeps a stop token that the template writes as another."""

    @abstractmethod
    def samples(self, key: str) -> Iterable[Sample]: ...

    @abstractmethod
    def ids(self, sample: Sample) -> Ids:
        """A new array of its prompt and output, without the stop token."""


def newest_chain(memory: Memory, turns: Sequence[SentTurn]) -> list[Sample]:
    """The last turn that is known for certain, after those that its own prompt replayed."""
    known: dict[str, Sample] = {}
    newest, positions = None, {turn.position for turn in turns}
    for turn in turns:
        samples = [
            sample
            for sample in memory.samples(turn.key)
            if turn.may_be(sample.reasoning)
            and (sample.origin.link is None or sample.origin.link.name in known)
        ]
        known |= {sample.name: sample for sample in samples}
        samples = [sample for sample in samples if sample.call_ids & turn.call_ids] or samples
        # Samples can look alike once their reasoning is gone, and a guess could be wrong.
        if len({sample.name for sample in samples}) == 1 and turn.position + 1 not in positions:
            newest = samples[-1]
    chain = []
    while newest:
        chain.append(newest)
        newest = known[newest.origin.link.name] if newest.origin.link else None
    return chain[::-1]
