"""Reuses the very ids that were sampled when a client sends a turn back.

Whether the template would keep those ids is learned by rendering, with a mark in place of each
replayed thought.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenway.core.conversation import Conversation, Message, ToolCall
from tokenway.core.errors import InvalidRequest
from tokenway.core.events import Answer
from tokenway.core.sampling import Span
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.samples import (
    History,
    Link,
    Memory,
    Origin,
    Sample,
    answer_digest,
    checksum,
    fingerprint,
    history_of,
    newest_chain,
    next_key,
    reasoning_digest,
)
from tokenway.templates.history import lift_inline_thought
from tokenway.tokens.encoder import Ids, to_ids
from tokenway.tokens.marks import BEFORE_TURN, MESSAGE, THOUGHT, enclose
from tokenway.tokens.patterns import any_of

_EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*\Z")
"""Qwen3 switches thinking off with this, and leaves it out of past turns."""


class Built(NamedTuple):
    ids: Ids
    origin: Origin
    replayed_spans: Sequence[Span] = ()
    diverged_at: int | None = None
    """Where the prompt first differs from the remembered sequence, if it had to."""


class Replay:
    def __init__(self, model_format: ModelFormat) -> None:
        self._model_format = model_format
        self._vocabulary = fingerprint(model_format.vocabulary)
        ends = [
            model_format.vocabulary.decode([id])
            for id in model_format.stop_ids & model_format.vocabulary.control_ids
        ]
        self._turn_end = re.compile(any_of([*ends, *model_format.template.value.turn_ends]))
        self._closers = self._find_closers()

    def _find_closers(self) -> frozenset[int]:
        """The stop ids that only end a turn. Others also open the next, by saying whose it is."""
        messages = (Message("user", ("a",)), Message("assistant", (THOUGHT,)))
        try:
            text = self._model_format.write_guarded(
                Conversation(messages, add_generation_prompt=False)
            )
        except InvalidRequest:
            return self._model_format.stop_ids
        ends = self._turn_end.findall(text.rpartition(THOUGHT)[2])
        return self._model_format.stop_ids & {
            self._model_format.vocabulary.controls[end] for end in ends
        }

    def history(self, conversation: Conversation, owner: str) -> History:
        return history_of(conversation, self._vocabulary + owner)

    def build(
        self, conversation: Conversation, owner: str, memory: Memory, *, append_only: bool
    ) -> Built:
        model_format, history = self._model_format, self.history(conversation, owner)
        guarded = model_format.guard.conversation(conversation)
        chain = newest_chain(memory, history.turns)
        if chain and (built := self._continue(chain, memory, guarded, history.key, append_only)):
            return built
        text = model_format.write_guarded(guarded)
        ids = model_format.encode(text)
        pairs = enumerate(zip(ids, memory.ids(chain[-1]) if chain else (), strict=False))
        diverged_at = next((index for index, (new, old) in pairs if new != old), None)
        return Built(
            ids, _Written(text).origin(history.key, len(guarded.messages)), (), diverged_at
        )

    def sample(
        self, origin: Origin, prompt: Ids, output: Ids, answer: Answer, has_thought: bool
    ) -> Sample | None:
        if len(answer.tool_calls) > 1 and self._model_format.repairs.splits_calls():
            return None  # It comes back as several turns, with results between them.
        stop_id = output[-1] if output and output[-1] in self._model_format.stop_ids else None
        body = output if stop_id is None else output[:-1]
        key = next_key(origin.history, answer_digest(answer))
        return Sample(
            key,
            next_key(key, checksum(prompt + body)),
            origin,
            has_thought or bool(origin.opener),
            reasoning_digest(answer.reasoning),
            tuple(call.written_id for call in answer.tool_calls),
            frozenset(call.id for call in answer.tool_calls),
            len(body),
            stop_id,
        )

    def _continue(
        self,
        chain: Sequence[Sample],
        memory: Memory,
        guarded: Conversation,
        history: str,
        append_only: bool,
    ) -> Built | None:
        model_format, sample, origin = self._model_format, chain[-1], chain[-1].origin
        text = model_format.write_guarded(
            replace(guarded, messages=_marked(guarded.messages, chain))
        )
        earliest = max(text.find(BEFORE_TURN), 0)
        text = text[:earliest] + text[earliest:].replace(BEFORE_TURN, "")
        is_last = origin.position == len(guarded.messages) - 1
        following = len(text) if is_last else text.find(MESSAGE)
        ends = list(self._turn_end.finditer(text, earliest, max(following, 0)))
        if not ends:
            return None
        end = ends[-1]
        turn, rest = (
            text[origin.head_length : end.start()],
            text[end.start() :].replace(MESSAGE, ""),
        )
        written = _Written(text[: end.start()] + rest)
        is_kept = (
            origin.follows_template
            and end.start() >= origin.head_length
            and written.checksum(origin.head_length) == origin.head
            and (
                not sample.has_thought
                or THOUGHT in turn
                or (bool(origin.opener) and turn.startswith(origin.opener))
            )
        )
        if not (is_kept or append_only):
            return None
        end_id = model_format.vocabulary.controls[end[0]]
        if sample.stop_id is not None and end_id in self._closers:
            end_id = sample.stop_id
        is_replaced = append_only and end_id not in model_format.stop_ids
        if sample.stop_id is not None and is_replaced and memory.keeps_stop_tokens:
            end_id, is_kept = sample.stop_id, False
        ids = memory.ids(sample)
        span = (len(ids) - sample.length, len(ids) + (end_id == sample.stop_id))
        link = Link(sample.name, span, len(ids))
        ids += to_ids([end_id])
        # With its end token in front, the rest is encoded just as it is in a whole prompt.
        ids += model_format.encoder.encode(rest, at_start=False)[1:]
        new = written.origin(history, len(guarded.messages))
        spans = [each.origin.link.span for each in chain if each.origin.link]
        return Built(ids, new._replace(link=link, follows_template=is_kept), [*spans, span])


class _Written:
    """A prompt's text, encoded once for the checksums of its starts."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._data = memoryview(text.encode("utf-32-le", "surrogatepass")).cast("I")

    def checksum(self, length: int) -> str:
        return checksum(self._data[:length])

    def origin(self, history: str, position: int) -> Origin:
        text = self._text
        empty = _EMPTY_THOUGHT.search(text, max(0, len(text) - 64))
        head = empty.start() if empty else len(text)
        return Origin(history, position, head, self.checksum(head), text[head:])


def _marked(messages: Sequence[Message], chain: Sequence[Sample]) -> tuple[Message, ...]:
    """Replayed turns in one spelling whatever the client made of them, and later ones marked."""
    marked, last = list(messages), chain[-1].origin.position
    for sample in chain:
        position = sample.origin.position
        marked[position] = _replayed(messages[position], sample.has_thought)
        restore_ids(marked, position, sample.written_ids)
    for position in reversed(range(last)):
        message = marked[position]
        if message.role != "assistant" and message.text().strip():
            parts = [enclose(p, BEFORE_TURN) if isinstance(p, str) else p for p in message.parts]
            marked[position] = replace(message, parts=tuple(parts))
            break
    for position in range(last + 1, len(messages)):
        message = marked[position]
        if message.role != "assistant":
            parts = [
                enclose(p, MESSAGE) if isinstance(p, str) else p for p in message.parts or ("",)
            ]
            marked[position] = replace(message, parts=tuple(parts))
    return tuple(marked)


def _replayed(message: Message, has_thought: bool) -> Message:
    known: Message | None = message.derived.get(key := (_replayed, has_thought))
    if known is None:
        calls = tuple(ToolCall(call.id, call.name, "{}", {}) for call in message.calls)
        text = lift_inline_thought(message).text("").strip()
        known = Message("assistant", (text,), THOUGHT if has_thought else None, calls)
        message.derived[key] = known
    return known


def restore_ids(messages: list[Message], position: int, written: Sequence[str | None]) -> None:
    """The sampled tokens hold those ids, so the results must name them too."""
    if not any(written):
        return
    turn = messages[position]
    renamed = {call.id: id for call, id in zip(turn.calls, written, strict=False) if id}
    if not renamed or len(set(renamed.values())) != len(turn.calls):
        return
    calls = tuple(replace(call, id=renamed[call.id]) for call in turn.calls)
    messages[position] = replace(turn, calls=calls)
    for place in range(position + 1, len(messages)):
        if (result := messages[place]).role == "assistant":
            break
        if result.call_id in renamed:
            messages[place] = replace(result, call_id=renamed[result.call_id])
