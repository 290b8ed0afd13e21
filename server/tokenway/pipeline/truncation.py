"""Makes a prompt fit. Ids are dropped, or turns are: nothing is decoded and encoded again."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace

from tokenway.conversation import Conversation, Message
from tokenway.formats.model import Model
from tokenway.tokens.encoder import Ids, to_ids
from tokenway.tokens.guard import inline_thought
from tokenway.tokens.marks import SPAN_END, SPAN_START, enclose, unguard

_SPAN_MARK = re.compile(f"([{SPAN_START}{SPAN_END}])")


def drop_oldest_turns(
    model: Model, conversation: Conversation, room: int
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
        return shorter, model.encode(model.write(shorter))

    first_fit = bisect_left(cuts, True, key=lambda cut: len(starting_at(cut)[1]) <= room)
    return starting_at(cuts[first_fit]) if first_fit < len(cuts) else None


def drop_middle_of_content(model: Model, conversation: Conversation, room: int) -> Ids | None:
    """Instructions, markup, calls and images stay; a message in the middle may become empty."""
    guarded = model.guard.conversation(conversation)
    marked = replace(guarded, messages=tuple(map(_mark_content, guarded.messages)))
    text, starts, ends = _take_spans(model.trim_before_bos(model.write_guarded(marked)))
    tokens = list(model.encoder.locate(text))
    ids = to_ids(token.id for token in tokens)
    excess = len(model.with_one_bos(ids, model.prefix_ids)) - room

    plain = unguard(text)
    characters: list[list[int]] = []  # Tokens that share a character go or stay together.
    for index, (id, start, end) in enumerate(tokens):
        span = bisect_right(starts, end - 1) - 1
        if span < 0 or end > ends[span] or id in model.vocabulary.control_ids:
            continue
        if plain[start : starts[span]].strip(" "):
            continue
        if characters and start < tokens[characters[-1][-1]].end:
            characters[-1].append(index)
        else:
            characters.append([index])
    shorter = _without(ids, characters, excess, middle=True)
    return None if shorter is None else model.with_one_bos(shorter, model.prefix_ids)


def drop_raw(model: Model, ids: Ids, room: int, *, middle: bool) -> Ids | None:
    """A raw prompt has no turns: its control tokens and its last token stay."""
    vocabulary = model.vocabulary
    characters: list[list[int]] = []
    for index, id in enumerate(ids[:-1]):
        if id in vocabulary.control_ids:
            continue
        continues = b"\x80" <= vocabulary.bytes_of(id)[:1] < b"\xc0"
        if continues and characters:
            characters[-1].append(index)
        else:
            characters.append([index])
    return _without(ids, characters, len(ids) - room, middle=middle)


def _without(ids: Ids, groups: Sequence[list[int]], excess: int, *, middle: bool) -> Ids | None:
    spare = sum(map(len, groups)) - excess
    if spare <= 0:
        return None
    head = spare // 2 if middle else 0
    dropped: set[int] = set()
    for group in groups:
        head -= len(group)
        if head < 0 and len(dropped) < excess:
            dropped.update(group)
    return to_ids(id for index, id in enumerate(ids) if index not in dropped)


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
