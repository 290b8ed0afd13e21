"""Reuses the very ids that were sampled when a client sends a turn back.

A turn is recognised by the history before it, its content and its calls. Its record holds the
whole sequence up to its end, so only the newest recognised turn is needed. Whether the template
would keep that sequence is learned by rendering, with a mark in place of each replayed thought.
"""

import json
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any, NamedTuple

from cachetools import TTLCache

from tokenway.core.conversation import Conversation, Image, Message, ToolCall
from tokenway.core.errors import InvalidRequest
from tokenway.core.events import Answer
from tokenway.core.spans import Span
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.written_ids import restore_ids
from tokenway.templates.history import lift_inline_thought
from tokenway.tokens.encoder import Ids, to_ids
from tokenway.tokens.marks import BEFORE_TURN, MESSAGE, THOUGHT, enclose
from tokenway.tokens.patterns import any_of

_EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*\Z")
"""Qwen3 switches thinking off with this, and leaves it out of past turns."""


def _digest(*values: Any) -> bytes:
    return blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=16).digest()


def _extend(history: bytes, message: Message) -> bytes:
    """Leaves out what clients change without meaning to: reasoning, spacing and call ids."""
    if message.role != "assistant":
        parts = [[part.url] if isinstance(part, Image) else part for part in message.parts]
        return _digest(history.hex(), message.role, parts)
    calls = [(call.name, call.values) for call in message.calls]
    return _digest(history.hex(), lift_inline_thought(message).text("").strip(), calls)


class _Turn(NamedTuple):
    position: int
    has_thought: bool
    reasoning: bytes
    written_ids: tuple[str | None, ...]

    def is_unedited(self, messages: Sequence[Message]) -> bool:
        sent = (lift_inline_thought(messages[self.position]).reasoning or "").strip()
        return not sent or _digest(sent) == self.reasoning


@dataclass(frozen=True, slots=True)
class Origin:
    """How a prompt came about, to be stored with what is sampled after it."""

    history: bytes
    position: int
    head_length: int
    head: bytes
    opener: str
    """The prompt's text is its head and this."""
    turns: tuple[_Turn, ...] = ()
    replayed_spans: tuple[Span, ...] = ()
    follows_template: bool = True


@dataclass(frozen=True, slots=True)
class _Record:
    origin: Origin
    turns: tuple[_Turn, ...]
    ids: Ids
    sampled: int
    stop_id: int | None
    call_ids: frozenset[str]


class Built(NamedTuple):
    ids: Ids
    origin: Origin
    diverged_at: int | None
    """Where the prompt first differs from the remembered sequence, if it had to."""


def _size(records: list[_Record]) -> int:
    return sum(1000 + 4 * len(record.ids) + 8 * len(record.turns) for record in records)


class Replay:
    def __init__(self, model: ModelFormat, capacity_bytes: int, seconds: float) -> None:
        self._model = model
        self._records: TTLCache[bytes, list[_Record]] = TTLCache(
            capacity_bytes, seconds, getsizeof=_size
        )
        self._lock = threading.Lock()
        ends = [
            model.vocabulary.decode([id]) for id in model.stop_ids & model.vocabulary.control_ids
        ]
        self._turn_end = re.compile(any_of([*ends, *model.template.value.turn_ends]))
        self._closers = self._find_closers()

    def _find_closers(self) -> frozenset[int]:
        """The stop ids that only end a turn. Others also open the next, by saying whose it is."""
        messages = (Message("user", ("a",)), Message("assistant", (THOUGHT,)))
        try:
            text = self._model.write_guarded(Conversation(messages, add_generation_prompt=False))
        except InvalidRequest:
            return self._model.stop_ids
        ends = self._turn_end.findall(text.rpartition(THOUGHT)[2])
        return self._model.stop_ids & {self._model.vocabulary.controls[end] for end in ends}

    def build(self, conversation: Conversation, owner: str, *, append_only: bool) -> Built:
        model, messages = self._model, conversation.messages
        tools = [tool.definition for tool in conversation.tools]
        history = _digest(
            owner, tools, conversation.thinking, conversation.effort, conversation.options
        )
        keys = [history := _extend(history, message) for message in messages]
        guarded = model.guard.conversation(conversation)
        record = self._newest(conversation, keys)
        if record and (built := self._continue(record, guarded, history, append_only)):
            return built
        text = model.write_guarded(guarded)
        ids = model.encode(text)
        diverged_at = None
        if record:
            pairs = enumerate(zip(ids, record.ids, strict=False))
            diverged_at = next((index for index, (new, old) in pairs if new != old), None)
        return Built(ids, _origin(history, len(messages), text), diverged_at)

    def remember(
        self, origin: Origin, prompt: Ids, sampled: Ids, answer: Answer, has_thought: bool
    ) -> None:
        if len(answer.tool_calls) > 1 and self._model.repairs.splits_calls():
            return  # It comes back as several turns, with results between them.
        stop_id = sampled[-1] if sampled and sampled[-1] in self._model.stop_ids else None
        body = sampled if stop_id is None else sampled[:-1]
        reasoning = _digest((answer.reasoning or "").strip())
        written_ids = tuple(call.written_id for call in answer.tool_calls)
        turn = _Turn(origin.position, has_thought or bool(origin.opener), reasoning, written_ids)
        call_ids = frozenset(call.id for call in answer.tool_calls)
        record = _Record(origin, (*origin.turns, turn), prompt + body, len(body), stop_id, call_ids)
        calls = tuple(ToolCall.parse(c.id, c.name, c.arguments) for c in answer.tool_calls)
        key = _extend(origin.history, Message("assistant", (answer.content or "",), calls=calls))
        with self._lock:
            records = self._records.get(key, [])
            if same := next((other for other in records if other.ids == record.ids), None):
                record = replace(
                    record,
                    call_ids=call_ids | same.call_ids if len(same.call_ids) < 16 else call_ids,
                )
            records = [*(other for other in records if other is not same), record]
            if _size(records) <= self._records.maxsize:
                self._records[key] = records
            else:  # Keeping only some of the samples would make a guess look certain.
                self._records.pop(key, None)

    def _newest(self, conversation: Conversation, keys: list[bytes]) -> _Record | None:
        messages = conversation.messages
        for position in reversed(range(len(messages) - conversation.continue_final_message)):
            is_followed_by_own = [m.role for m in messages[position + 1 : position + 2]] == [
                "assistant"
            ]
            if messages[position].role != "assistant" or is_followed_by_own:
                continue
            with self._lock:
                if records := self._records.get(keys[position], []):
                    self._records[keys[position]] = records  # Restarts its time to live.
            records = [r for r in records if all(turn.is_unedited(messages) for turn in r.turns)]
            sent_ids = {call.id for call in messages[position].calls}
            records = [r for r in records if r.call_ids & sent_ids] or records
            # Samples can look alike once their reasoning is gone, and a guess could be wrong.
            if len(records) == 1:
                return records[0]
        return None

    def _continue(
        self, record: _Record, guarded: Conversation, history: bytes, append_only: bool
    ) -> Built | None:
        model, origin = self._model, record.origin
        text = model.write_guarded(
            replace(guarded, messages=_marked(guarded.messages, record.turns))
        )
        earliest = max(text.find(BEFORE_TURN), 0)
        text = text.replace(BEFORE_TURN, "")
        is_last = origin.position == len(guarded.messages) - 1
        following = len(text) if is_last else text.find(MESSAGE)
        ends = list(self._turn_end.finditer(text, earliest, max(following, 0)))
        if not ends:
            return None
        end = ends[-1]
        turn = text[origin.head_length : end.start()]
        is_kept = (
            origin.follows_template
            and end.start() >= origin.head_length
            and _digest(text[: origin.head_length]) == origin.head
            and (
                not record.turns[-1].has_thought
                or THOUGHT in turn
                or (bool(origin.opener) and turn.startswith(origin.opener))
            )
        )
        if not (is_kept or append_only):
            return None
        written_end = model.vocabulary.controls[end[0]]
        keeps_stop = record.stop_id is not None and (
            written_end == record.stop_id or written_end in self._closers
        )
        ids = record.ids + to_ids([record.stop_id or 0 if keeps_stop else written_end])
        # With its end token in front, the rest is encoded just as it is in a whole prompt.
        ids += model.encoder.encode(text[end.start() :].replace(MESSAGE, ""), at_start=False)[1:]
        span = (len(record.ids) - record.sampled, len(record.ids) + keeps_stop)
        new = replace(
            _origin(history, len(guarded.messages), text.replace(MESSAGE, "")),
            turns=record.turns,
            replayed_spans=(*origin.replayed_spans, span),
            follows_template=is_kept,
        )
        return Built(ids, new, None)


def _origin(history: bytes, position: int, text: str) -> Origin:
    empty = _EMPTY_THOUGHT.search(text, max(0, len(text) - 64))
    head = text[: empty.start()] if empty else text
    return Origin(history, position, len(head), _digest(head), text[len(head) :])


def _marked(messages: Sequence[Message], turns: Sequence[_Turn]) -> tuple[Message, ...]:
    """Replayed turns in one spelling whatever the client made of them, and later ones marked."""
    marked = list(messages)
    for turn in turns:
        message = lift_inline_thought(messages[turn.position])
        calls = tuple(ToolCall(call.id, call.name, "{}", {}) for call in message.calls)
        thought = THOUGHT if turn.has_thought else None
        marked[turn.position] = Message("assistant", (message.text("").strip(),), thought, calls)
        restore_ids(marked, turn.position, turn.written_ids)
    for position in reversed(range(turns[-1].position)):
        message = marked[position]
        if message.role != "assistant" and message.text().strip():
            parts = [enclose(p, BEFORE_TURN) if isinstance(p, str) else p for p in message.parts]
            marked[position] = replace(message, parts=tuple(parts))
            break
    for position in range(turns[-1].position + 1, len(messages)):
        message = marked[position]
        if message.role != "assistant":
            parts = [
                enclose(p, MESSAGE) if isinstance(p, str) else p for p in message.parts or ("",)
            ]
            marked[position] = replace(message, parts=tuple(parts))
    return tuple(marked)
