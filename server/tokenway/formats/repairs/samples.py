"""Small conversations in every shape that clients build up, each text of which is its own word."""

from collections.abc import Iterator
from typing import NamedTuple

from tokenway.core.conversation import Conversation, Message, Role, Tool, ToolCall

# S system, U user, A answer, C call, D two calls, T text and a call, R a result for the oldest open
# call, X a result without a call, P a user's two parts. Lower case is a message without text.
_SHAPES = """
U SU SUAU SSU USU UASU UASAU UAS UU SUU UAAU UA SUA AU SAU A S PU sU u UaU
UCR SUCR SUCRAU UCRCR UCRAUCR UDRR UTR UTRTR UTRAU UACRAU UCr
UCRU UCRUCR UCRS UCRSU UCRSAU UCSR UC UCU UCAU UDR UDRU UDRCR CR SCR CRU
UX XU UAX UXAU UCX UCRX UCUR
""".split()
_ROLES: dict[str, Role] = {"S": "system", "U": "user", "P": "user", "R": "tool", "X": "tool"}
_KEY = {"key": {"type": "string", "description": "A value."}}
_CALLED = Tool(
    {
        "name": "called",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": _KEY, "required": ["key"]},
    }
)
_OTHER = Tool({**_CALLED.definition, "name": "probetool"})
_BARE = Tool({"name": "probebare"})


class Sample(NamedTuple):
    conversation: Conversation
    words: list[str]
    """What its prompt must hold."""


def samples(*, with_tools: bool) -> Iterator[Sample]:
    for shape in _SHAPES:
        yield sample(shape, (_CALLED, _OTHER) if with_tools else ())
    if with_tools:
        yield sample("U", (_CALLED, _BARE))


def sample(shape: str, tools: tuple[Tool, ...] = ()) -> Sample:
    words = [tool.name for tool in tools[1:]]
    open_ids: list[str] = []

    def word() -> str:
        words.append(f"probe{len(words):04}")
        return words[-1]

    def call() -> ToolCall:
        open_ids.append(word().replace("probe", "calls"))
        return ToolCall.of(open_ids[-1], _CALLED.name, {"key": words[-1]})

    def message(letter: str) -> Message:
        kind = letter.upper()
        count = {"C": 0, "D": 0, "P": 2}.get(kind, 1)
        parts = tuple(word() if letter == kind else "" for _ in range(count))
        if kind in "RX":
            return Message("tool", parts, call_id=open_ids.pop(0) if kind == "R" else "unknown00")
        calls = tuple(call() for _ in range({"C": 1, "T": 1, "D": 2}.get(kind, 0)))
        # Whether a thought is kept is the maker's choice, so it is not among the words.
        thought = "A thought." if kind == "T" else None
        return Message(_ROLES.get(kind, "assistant"), parts, thought, calls)

    return Sample(Conversation(tuple(map(message, shape)), tools), words)
