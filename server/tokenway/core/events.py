"""What a generation produces. A buffered reply is the fold of the streamed events."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Content:
    text: str


@dataclass(slots=True)
class CallStart:
    index: int
    id: str
    name: str
    written_id: str | None = None


@dataclass(slots=True)
class CallArguments:
    """More of the latest call's arguments."""

    index: int
    text: str


Event = Reasoning | Content | CallStart | CallArguments
TextKind = type[Reasoning] | type[Content]
FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    matched: str | int | None = None
    """The request's stop string or stop id that ended the generation."""
    malformed: Sequence[str] = ()
    forced: Sequence[int] = ()
    """Positions of the output tokens that the gateway wrote to close a thought."""


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: str
    written_id: str | None = None
    """The id that the model wrote, in formats that have one. It need not be unique."""


@dataclass(frozen=True, slots=True)
class Answer:
    """A whole assistant turn."""

    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[Call] = field(default_factory=list)


def fold(events: Iterable[Event]) -> Answer:
    reasoning: list[str] = []
    content: list[str] = []
    calls: list[tuple[CallStart, list[str]]] = []
    for event in events:
        match event:
            case Reasoning(text):
                reasoning.append(text)
            case Content(text):
                content.append(text)
            case CallStart():
                calls.append((event, []))
            case CallArguments(index, text):
                calls[index][1].append(text)
    return Answer(
        "".join(reasoning) or None,
        "".join(content) or None,
        [Call(start.id, start.name, "".join(text), start.written_id) for start, text in calls],
    )
