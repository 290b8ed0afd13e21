"""How the context is shared between a prompt and its reply."""

from dataclasses import dataclass, replace
from typing import Self

from tokenway.config.settings import Truncation
from tokenway.core.errors import ContextOverflow

_DEFAULT_REPLY_ROOM = 4096


@dataclass(frozen=True)
class Window:
    """The context, and how much of it the reply is to have."""

    length: int | None
    max_tokens: int | None = None
    truncation: Truncation = "disabled"
    is_firm: bool = False
    """Whether a prompt that cannot leave room for `max_tokens` is an overflow."""

    def fits(self, prompt_tokens: int) -> bool:
        return self.length is None or prompt_tokens + (self.max_tokens or 1) <= self.length

    @property
    def room(self) -> int:
        """For a truncated prompt."""
        length = self.length or 0
        if self.max_tokens is None:
            return length - max(1, min(_DEFAULT_REPLY_ROOM, length // 4))
        return length - max(1, self.max_tokens)

    def with_flexible_reply(self) -> Self:
        """For a `max_tokens` that may shrink: it claims at most a quarter of the context."""
        if self.truncation == "disabled" or not self.length or not self.max_tokens:
            return replace(self, max_tokens=None)
        return replace(self, max_tokens=min(self.max_tokens, self.length // 4))

    def attempts(self) -> list[Self]:
        """The windows to try in turn, each with a smaller claim for the reply."""
        if self.is_firm:
            return [self]
        least = type(self)(self.length)
        if self.truncation == "disabled":
            return [least]
        return list(dict.fromkeys([self, self.with_flexible_reply(), least]))

    def longest_prompt(self, asked: int) -> int | None:
        """For `truncate_prompt_tokens`. With -1, or more than fits, the reply has its room."""
        if not self.length:
            return None if asked < 0 else asked
        if 0 <= asked < self.length:
            return asked
        wanted = self.max_tokens if self.max_tokens and self.max_tokens < self.length else None
        return replace(self, max_tokens=wanted).room

    def overflow(self, prompt_tokens: int, *, exact: bool = True) -> ContextOverflow:
        claim = self.max_tokens if self.is_firm else 0
        return ContextOverflow(self.length or 0, prompt_tokens, claim or 0, exact=exact)
