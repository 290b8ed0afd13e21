"""Repairs of how calls and their results pair up."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenway.core.conversation import Conversation, Message, ToolCall
from tokenway.formats.repairs.roles import with_messages
from tokenway.templates.history import lift_inline_thought, sort_results

_NO_RESULT = "[No result was given.]"


class _Step(NamedTuple):
    """A message with the results right after it. None, if the history starts with results."""

    message: Message | None
    results: list[Message]

    @property
    def calls(self) -> Sequence[ToolCall]:
        return self.message.calls if self.message else ()

    @property
    def head(self) -> list[Message]:
        return [self.message] if self.message else []

    def paired(self) -> tuple[list[Message | None], list[Message]]:
        """The result of each call, and the results that answer none of them."""
        if [call.id for call in self.calls] == [result.call_id for result in self.results]:
            return [*self.results], []
        waiting: dict[str | None, deque[int]] = defaultdict(deque)
        for place, call in enumerate(self.calls):
            waiting[call.id].append(place)
        answers: list[Message | None] = [None] * len(self.calls)
        strays = []
        for result in self.results:
            if places := waiting[result.call_id]:
                answers[places.popleft()] = result
            else:
                strays.append(result)
        return answers, strays


def _steps(messages: Sequence[Message]) -> list[_Step]:
    steps = [_Step(None, [])]
    for message in messages:
        if message.role == "tool":
            steps[-1].results.append(message)
        else:
            steps.append(_Step(message, []))
    return steps


def _is_well_paired(messages: Sequence[Message]) -> bool:
    """Whether all calls have their results at once and in order, and there is no other result."""
    due: list[str] = []
    for message in messages:
        if message.role == "tool":
            if not due or due.pop() != message.call_id:
                return False
        elif due:
            return False
        elif message.calls:
            due = [call.id for call in reversed(message.calls)]
    return not due


def _no_result(call: ToolCall) -> Message:
    return Message("tool", (_NO_RESULT,), call_id=call.id, name=call.name)


def _as_user(result: Message, name: str | None) -> Message:
    lead = f"Result of the call to {name}:\n" if name else "Result of a tool call:\n"
    return Message("user", (lead,)).with_more(result.parts)


def results_as_user(conversation: Conversation) -> Conversation:
    names: dict[str | None, str] = {}
    messages = []
    for message in sort_results(conversation.messages):
        names.update((call.id, call.name) for call in message.calls)
        is_result = message.role == "tool"
        name = names.get(message.call_id, message.name)
        messages.append(_as_user(message, name) if is_result else message)
    return with_messages(conversation, messages)


def stray_results_as_user(conversation: Conversation) -> Conversation:
    """A stray result does not follow its call at once, or is the second for it."""
    if _is_well_paired(conversation.messages):
        return conversation
    names: dict[str | None, str] = {}
    messages: list[Message] = []
    for step in _steps(conversation.messages):
        names.update((call.id, call.name) for call in step.calls)
        answers, strays = step.paired() if step.results else ([], [])
        messages += step.head
        messages += filter(None, answers) if strays else step.results
        messages += [_as_user(m, names.get(m.call_id, m.name)) for m in strays]
    return with_messages(conversation, messages)


def add_missing_results(conversation: Conversation) -> Conversation:
    if _is_well_paired(conversation.messages):
        return conversation
    steps, messages = _steps(conversation.messages), []
    for step in steps:
        messages += [*step.head, *step.results]
        is_open = step is steps[-1] and not conversation.add_generation_prompt
        if len(step.results) < len(step.calls) and not is_open:
            pairs = zip(step.calls, step.paired()[0], strict=True)
            missing = [_no_result(call) for call, answer in pairs if not answer]
            messages += missing[: len(step.calls) - len(step.results)]
    return with_messages(conversation, messages)


def one_call_a_turn(conversation: Conversation) -> Conversation:
    def turns(step: _Step) -> Iterator[Message]:
        if not step.message or len(step.calls) < 2:
            yield from (*step.head, *step.results)
            return
        answers, strays = step.paired()
        for place, (call, answer) in enumerate(zip(step.calls, answers, strict=True)):
            yield replace(Message("assistant") if place else step.message, calls=(call,))
            yield answer or (strays.pop(0) if strays else _no_result(call))
        yield from strays

    return with_messages(conversation, (m for s in _steps(conversation.messages) for m in turns(s)))


def preambles_after_results(conversation: Conversation) -> Conversation:
    """For a format in which a turn is either text or calls.

    A turn of its own for the text would teach the model to end its turn before it calls.
    """
    messages: list[Message] = []
    for step in _steps(conversation.messages):
        message = step.message and step.calls and lift_inline_thought(step.message)
        if message and message.text().strip():
            *results, last = step.results or [_no_result(step.calls[0])]
            note = f"[With this call, the assistant wrote: {message.text()}]"
            images = tuple(part for part in message.parts if not isinstance(part, str))
            messages += [replace(message, parts=images), *results, last.with_more((note,), "\n\n")]
        else:
            messages += [*step.head, *step.results]
    return with_messages(conversation, messages)
