"""Rearrangements of a history that several templates need."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenway.core.conversation import Message, ToolCall
from tokenway.tokens.guard import inline_thought


def result_runs(
    messages: Sequence[Message],
) -> Iterator[tuple[list[Message], Sequence[ToolCall] | None]]:
    """Runs of tool results with the calls before them, and runs of other messages with None."""
    calls: Sequence[ToolCall] = ()
    run: list[Message] = []
    has_results = False
    for message in messages:
        if (message.role == "tool") != has_results:
            if run:
                yield run, calls if has_results else None
            run, has_results = [], not has_results
        if message.role == "assistant":
            calls = message.calls
        run.append(message)
    if run:
        yield run, calls if has_results else None


def in_call_order(results: list[Message], calls: Sequence[ToolCall]) -> list[Message]:
    if len(results) < 2:
        return results
    places: dict[str | None, int] = {call.id: place for place, call in enumerate(calls)}
    if any(result.call_id not in places for result in results):
        return results
    return sorted(results, key=lambda result: places[result.call_id])


def sort_results(messages: Sequence[Message]) -> list[Message]:
    """For formats that pair a result with its call by position alone."""
    return [m for run, calls in result_runs(messages) for m in in_call_order(run, calls or ())]


def fold_late_instructions(
    messages: Sequence[Message], *, keep_between_users: bool = False
) -> list[Message]:
    """For formats with no place for a later system message: it joins a neighbour."""
    folded: list[Message] = []
    waiting = False
    for place, message in enumerate(messages):
        around = [other.role for other in messages[place - 1 : place + 2 : 2]]
        is_late = message.is_instruction and not (keep_between_users and around == ["user", "user"])
        if not folded or not (is_late or (waiting and message.role == "user")):
            folded.append(message)
            waiting = False
        elif folded[-1].role == "assistant":
            folded.append(Message("user", message.parts))
            waiting = True
        else:
            folded[-1] = folded[-1].with_more(message.parts, "\n\n")
            waiting = waiting and message.is_instruction
    return folded


def lift_inline_thought(message: Message) -> Message:
    """Moves `<think>...</think>` from the start of the content to the reasoning."""
    if not (thought := inline_thought(message)):
        return message
    return replace(message, reasoning=thought[2], parts=(thought[4] or "", *message.parts[1:]))
