"""Keeps typed text as text, whatever a template does to it.

The guard's marks do not survive every edit: deleting a character, or changing case, can make a
control string out of text that held none. So a Jinja template's own control strings are marked
instead, in its source, and no other in its output is trusted as it stands. A template may also put
one together, as in `'<|' + role + '|>'`. Those that it writes for harmless text too are its own.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokenway.core.conversation import Conversation, Message, ResponseFormat, Tool, ToolCall
from tokenway.core.errors import InvalidRequest
from tokenway.tokens.guard import Guard
from tokenway.tokens.marks import GUARD, OWN, without
from tokenway.tokens.vocabulary import Vocabulary

_TOOL = Tool({"name": "f", "description": "x", "parameters": {"type": "object", "properties": {}}})


def keep_as_text(guard: Guard, text: str, render_harmless: Callable[[], str]) -> str:
    """The template's output, in which every control string that typed text made is guarded."""
    if unmarked := guard.count(text):
        own = guard.count(render_harmless())
        for control in unmarked - own:
            if control in own:
                raise InvalidRequest(
                    f"The chat template would turn this request's text into the token {control}, "
                    "and it cannot be told from the template's own.",
                    "messages",
                )
            text = text.replace(control, control[0] + GUARD + control[1:])
    return without(OWN, text)


def without_typed_text(conversation: Conversation) -> Conversation:
    """The same roles, calls and switches, and none of the request's strings."""

    def blank(text: str) -> str:
        return "x" if text.strip() else ""

    def value(typed: Any) -> Any:
        """Of the same shape, since a template may put tags together for each key and item."""
        if isinstance(typed, dict):
            return {f"x{place}": value(item) for place, item in enumerate(typed.values())}
        if isinstance(typed, list):
            return list(map(value, typed))
        return blank(typed) if isinstance(typed, str) else typed

    def message(typed: Message) -> Message:
        parts = tuple(blank(part) if isinstance(part, str) else part for part in typed.parts)
        return Message(
            typed.role,
            parts,
            typed.reasoning and "x",
            tuple(ToolCall.of("a1B2c3D4e", "f", value(call.values)) for call in typed.calls),
            typed.call_id and "a1B2c3D4e",
            typed.name and "f",
        )

    options = conversation.options.items()
    return replace(
        conversation,
        messages=tuple(map(message, conversation.messages)),
        tools=(_TOOL,) * len(conversation.tools),
        forced_tool=conversation.forced_tool and "f",
        response_format=conversation.response_format and ResponseFormat({}),
        options={name: value for name, value in options if isinstance(value, bool | int | None)},
    )


class Defuser(Guard):
    """Makes harmless text for a template in Python, whose own strings cannot be marked.

    What such a template writes may depend on the text. So the text stays, and only the characters
    that a control string can begin with are replaced.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._table = {ord(control[0]): "\ufffd" for control in vocabulary.controls}

    def text(self, text: str) -> str:
        return super().text(text.translate(self._table))
