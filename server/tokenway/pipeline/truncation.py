"""Makes a prompt fit. Ids are dropped, or turns are: nothing is decoded and encoded again."""

import re
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenway.config.settings import Truncation
from tokenway.core.conversation import Conversation, Message
from tokenway.core.errors import ContextOverflow
from tokenway.formats.model_format import ModelFormat
from tokenway.tokens.encoder import Ids, to_ids
from tokenway.tokens.guard import inline_thought
from tokenway.tokens.marks import SPAN_END, SPAN_START, enclose, unguard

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


_SPAN_MARK = re.compile(f"([{SPAN_START}{SPAN_END}])")
_STAYS, _FIRST, _GOES_ON = range(3)
"""What may be dropped is a character's first token together with those that go on from it."""


def drop_oldest_turns(
    model_format: ModelFormat, conversation: Conversation, room: int
) -> tuple[Conversation, Ids] | None:
    """Drops earlier turns, then the oldest call-and-result steps of the current one."""
    messages, current = conversation.messages, conversation.last_user_index
    cuts = [
        index
        for index, message in enumerate(messages)
        if message.role == "user"
        or (index > current and message.role == "assistant" and messages[index - 1].role == "tool")
    ]

    def starting_at(cut: int) -> tuple[Conversation, Ids]:
        kept = [m for i, m in enumerate(messages) if i >= cut or i == current or m.is_instruction]
        shorter = replace(conversation, messages=tuple(kept))
        return shorter, model_format.encode(model_format.write(shorter))

    first_fit = bisect_left(cuts, True, key=lambda cut: len(starting_at(cut)[1]) <= room)
    return starting_at(cuts[first_fit]) if first_fit < len(cuts) else None


def drop_middle_of_content(
    model_format: ModelFormat, conversation: Conversation, room: int
) -> Ids | None:
    """Instructions, markup, calls and images stay; a message in the middle may become empty."""
    guarded = model_format.guard.conversation(conversation)
    marked = replace(guarded, messages=tuple(map(_mark_content, guarded.messages)))
    text, starts, ends = _take_spans(
        model_format.trim_before_bos(model_format.write_guarded(marked))
    )
    plain, controls = unguard(text), list(model_format.vocabulary.control_ids)
    span_starts, span_ends = np.array([0, *starts]), np.array([0, *ends])
    ids, kinds, previous_end = to_ids(), bytearray(), 0
    for part in model_format.encoder.locate(text):
        if not len(part.ids):
            continue
        span = np.maximum(np.searchsorted(span_starts, part.ends - 1, side="right") - 1, 0)
        is_inside = (part.ends <= span_ends[span]) & ~np.isin(part.ids, controls)
        for index in np.flatnonzero(is_inside & (part.starts < span_starts[span])):
            is_inside[index] = not plain[part.starts[index] : span_starts[span[index]]].strip(" ")
        shares_character = part.starts < np.append(previous_end, part.ends[:-1])
        kinds += (is_inside * np.where(shares_character, _GOES_ON, _FIRST)).astype(np.uint8).data
        ids.frombytes(part.ids.tobytes())
        previous_end = part.ends[-1]
    added = len(model_format.with_one_bos(ids[:64], model_format.prefix_ids)) - len(ids[:64])
    shorter = _without(ids, np.frombuffer(kinds, np.uint8), len(ids) + added - room, middle=True)
    return None if shorter is None else model_format.with_one_bos(shorter, model_format.prefix_ids)


def drop_raw(model_format: ModelFormat, ids: Ids, room: int, *, middle: bool) -> Ids | None:
    """A raw prompt has no turns: its control tokens and its last token stay."""
    kinds = _kinds_by_id(model_format)[np.frombuffer(ids, np.uint32)]
    kinds[-1] = _STAYS
    return _without(ids, kinds, len(ids) - room, middle=middle)


def cut(model_format: ModelFormat, ids: Ids, length: int, side: str) -> Ids:
    """vLLM's way, which cuts through markup too. Unlike there, BOS stays."""
    if side == "right":
        return ids[:length]
    kept = int(ids[0] == model_format.bos.value and length > 1)
    return ids[:kept] + ids[len(ids) - length + kept :]


@cache
def _kinds_by_id(model_format: ModelFormat) -> NDArray[np.uint8]:
    vocabulary, size = model_format.vocabulary, model_format.vocabulary_size
    goes_on = [b"\x80" <= vocabulary.bytes_of(id)[:1] < b"\xc0" for id in range(size)]
    kinds = np.where(goes_on, _GOES_ON, _FIRST).astype(np.uint8)
    kinds[list(vocabulary.control_ids)] = _STAYS
    return kinds


def _without(ids: Ids, kinds: NDArray[np.uint8], excess: int, *, middle: bool) -> Ids | None:
    """Drops at least `excess` ids in one run, and whole characters only."""
    may_go, places = kinds != _STAYS, range(len(ids))

    def rank(place: int) -> int:
        # A table of these would be as large as the ids, and `cumsum` holds the GIL.
        return int(np.count_nonzero(may_go[: place + 1]))

    if (spare := rank(len(ids)) - excess) <= 0:
        return None
    first = bisect_left(places, spare // 2 + 1 if middle else 1, key=rank)
    while first and kinds[first] == _GOES_ON and kinds[first - 1] != _STAYS:
        first -= 1
    end = bisect_left(places, rank(first) + excess - 1, key=rank) + 1
    while end < len(ids) and kinds[end] == _GOES_ON:
        end += 1
    staying = np.frombuffer(ids, np.uint32)[first:end][kinds[first:end] == _STAYS]
    return ids[:first] + to_ids(staying.tolist()) + ids[end:]


def _mark_content(message: Message) -> Message:
    def span(text: str) -> str:
        return enclose(text, SPAN_START, SPAN_END) if text.strip() else text

    if message.is_instruction:
        return message
    parts = [span(part) if isinstance(part, str) else part for part in message.parts]
    if thought := inline_thought(message):
        opening, reasoning, closing, answer = thought.groups("")
        parts[0] = opening + span(reasoning) + closing + span(answer)
    return replace(
        message, parts=tuple(parts), reasoning=message.reasoning and span(message.reasoning)
    )


def _take_spans(text: str) -> tuple[str, list[int], list[int]]:
    """The text without span marks, and where each span starts and ends once it is unguarded."""
    pieces = _SPAN_MARK.split(text)
    starts: list[int] = []
    ends: list[int] = []
    position, opened = 0, None
    for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(unguard(piece))
        if mark == SPAN_END and opened is not None:
            starts.append(opened)
            ends.append(position)
        opened = position if mark == SPAN_START else None
    return "".join(pieces[::2]), starts, ends
