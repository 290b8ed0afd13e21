"""A request, whichever protocol it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenway.config.settings import Truncation
from tokenway.core.conversation import Conversation
from tokenway.formats.reader import TextRules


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
    thinking_budget: int | None = None
    include_reasoning: bool = True
    truncation: Truncation | None = None
    """None leaves it to the server."""
    max_tokens_is_ceiling: bool = False
    """Whether `max_tokens` may shrink to the room that is left."""
    append_only: bool = False
    """Whether to replay turns even where the template would rewrite them."""
    cache_salt: str | None = None
    cache_key: str | None = None
    priority: int = 0

    @property
    def is_light(self) -> bool:
        """Whether, from a small body, it is sure to be prepared in a few milliseconds."""
        source = self.source
        if isinstance(source, RawPrompts):
            return self.n * len(source.prompts) <= 16
        return self.n <= 16 and len(source.messages) <= 64 and not source.needs_grammar
