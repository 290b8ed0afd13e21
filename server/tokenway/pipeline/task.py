"""A request, whichever protocol it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenway.config.settings import Truncation
from tokenway.core.conversation import Conversation
from tokenway.core.events import Event, Reasoning
from tokenway.formats.reader import TextRules
from tokenway.parsers.constraint import AnswerFormat
from tokenway.pipeline.samples import Memory


@dataclass(frozen=True, slots=True)
class Scope:
    """Keeps what is cached for one key or adapter from the others."""

    owner: str = ""
    shares_prefix_cache: bool = True
    adapter: str | None = None
    memory: Memory | None = None
    """None where turns are not replayed."""
    replay_owner: str = ""
    """Turns are replayed only where this is as it was when they were sampled."""
    is_recorded: bool = False


@dataclass(frozen=True, slots=True)
class RawPrompts:
    """Texts or ids whose markup is the caller's own."""

    prompts: Sequence[str | Sequence[int]]
    add_bos: bool = True


@dataclass(frozen=True, slots=True)
class Task:
    source: Conversation | RawPrompts
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The `Sampling` fields that the request sets."""
    n: int = 1
    is_streamed: bool = False
    rules: TextRules = field(default_factory=TextRules)
    answer_format: AnswerFormat | None = None
    """Unlike a conversation's `response_format`, which it overrides, no template sees it."""
    echo: bool = False
    thinking_budget: int | None = None
    include_reasoning: bool = True
    truncation: Truncation | None = None
    """None leaves it to the server."""
    most_prompt_tokens: int | None = None
    """If the request asks for a longer prompt to be cut. -1 is the room that the reply leaves."""
    cut_side: Literal["left", "right"] = "left"
    max_tokens_is_ceiling: bool = False
    """Whether clients send a large `max_tokens` anyway, so that truncation need not go by it."""
    append_only: bool = False
    """Whether to replay turns even where the template would rewrite them."""
    cache_salt: str | None = None
    cache_key: str | None = None
    priority: int = 0
    is_summary: bool = False
    """Whether it asks for a summary of its conversation, which may be longer than the context."""

    def shown(self, events: list[Event]) -> list[Event]:
        if self.include_reasoning:
            return events
        return [event for event in events if not isinstance(event, Reasoning)]

    @property
    def echoed_text(self) -> str:
        """Of a conversation, vLLM echoes a last message that is the assistant's."""
        if not self.echo or isinstance(self.source, RawPrompts):
            return ""
        last = self.source.messages[-1]
        return last.text() if last.role == "assistant" else ""

    @property
    def is_light(self) -> bool:
        """Whether, from a small body, it is sure to be prepared in a few milliseconds."""
        source = self.source
        if self.answer_format or self.is_summary or "bad_words" in self.sampling:
            return False
        if isinstance(source, RawPrompts):
            return self.n * len(source.prompts) <= 16
        return self.n <= 16 and len(source.messages) <= 64 and not source.needs_grammar


@dataclass(frozen=True, slots=True)
class PoolingTask:
    """Inputs to embed, or documents to rank for a query."""

    inputs: Sequence[str | Sequence[int]]
    query: str | None = None
    add_special_tokens: bool = True
    most_tokens: int | None = None
    """If the request asks for longer inputs to be cut. -1 is the model's own length."""
    cut_side: Literal["left", "right"] = "right"
    most_query_tokens: int | None = None
    most_document_tokens: int | None = None
    dimensions: int | None = None
    cache_salt: str | None = None
    priority: int = 0
    truncation: Truncation | None = None
    """None leaves it to the server."""

    @property
    def is_light(self) -> bool:
        return len(self.inputs) <= 16

    @property
    def field(self) -> str:
        return "input" if self.query is None else "documents"
