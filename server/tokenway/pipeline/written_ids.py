"""Gives a replayed turn the call ids that the model wrote, in place of the client's."""

from collections.abc import Sequence
from dataclasses import replace

from tokenway.core.conversation import Message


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
