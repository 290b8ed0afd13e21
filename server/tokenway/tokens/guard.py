"""Keeps typed text as text: no string in a request becomes a control token.

Each control string in a request gets a mark inside it. The encoder looks for control strings
first and removes the marks afterwards, so only those that the template wrote become tokens.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokenway.core.conversation import Conversation, Message, ResponseFormat, Tool, ToolCall
from tokenway.core.errors import InvalidRequest
from tokenway.tokens.marks import GUARD, OWN, without
from tokenway.tokens.patterns import SLICE, any_of, prefixes
from tokenway.tokens.vocabulary import Vocabulary

_INLINE_THOUGHT = re.compile(r"(\s*<think>)(.*?)(?:(</think>)(?!\s*<think>)(.*))?", re.DOTALL)
_BETWEEN_THOUGHTS = re.compile(r"</think>\s*<think>")
"""An agent's stored answer can start with the thought of each of its steps. They count as one."""

_TOOL = Tool({"name": "f", "description": "x", "parameters": {"type": "object", "properties": {}}})


def _bare(text: str) -> str:
    return text.replace(GUARD, "").replace(OWN, "")


class Guarded(str):
    """A marked string that templates compare, look up, sort and print as if it had no marks."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and _bare(self) == _bare(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_bare(self))

    def __lt__(self, other: str) -> bool:
        return _bare(self) < _bare(other)

    def __gt__(self, other: str) -> bool:
        return _bare(self) > _bare(other)

    def lower(self) -> str:
        """Jinja sorts by this."""
        return Guarded(super().lower())

    def __repr__(self) -> str:
        stand_in = next(c for c in map(chr, range(0x20000, 0x2A6D6)) if c not in self)
        return repr(self.replace(GUARD, stand_in)).replace(stand_in, GUARD)


class Guard:
    def __init__(self, vocabulary: Vocabulary) -> None:
        controls = vocabulary.controls
        # One pattern per first character: a search for a single literal start is far quicker.
        self._starts = [
            (
                first,
                re.compile(
                    f"{re.escape(first)}(?![{GUARD}{OWN}])(?=({self._rests(first, controls)}))"
                ),
            )
            for first in sorted({control[0] for control in controls})
        ]
        # A value can also complete a control string with what the template puts around it.
        self._head = re.compile(rf"{any_of(prefixes(controls))}\Z")
        self._longest = max(map(len, controls), default=0)
        tails = {control[cut:] for control in controls for cut in (1, 2) if len(control) > cut + 1}
        cores = {tail[:-1] for tail in tails}
        self._tail = re.compile(rf"{any_of(tails)}|{any_of(cores)}\Z")

    @staticmethod
    def _rests(first: str, controls: dict[str, int]) -> str:
        return any_of(control[1:] for control in controls if control[0] == first)

    def inside(self, text: str, mark: str = GUARD) -> str:
        """Marks the whole control strings that have no mark yet."""
        if len(text) > SLICE + self._longest:
            return "".join(self._inside_slice(text, at, mark) for at in range(0, len(text), SLICE))
        for first, pattern in self._starts:
            if first in text:
                text = pattern.sub(first.replace("\\", r"\\") + mark, text)
        return text

    def _inside_slice(self, text: str, start: int, mark: str) -> str:
        end = start + SLICE
        marked = self.inside(text[start : end + self._longest], mark)
        return marked[: len(marked) - len(self.inside(text[end : end + self._longest], mark))]

    def count(self, text: str) -> Counter[str]:
        """The control strings that have no mark."""
        return Counter(
            first + found[1]
            for first, pattern in self._starts
            if first in text
            for at in range(0, len(text), SLICE)
            for found in pattern.finditer(text, at, at + SLICE + self._longest)
            if found.start() < at + SLICE
        )

    def text(self, text: str) -> str:
        marked = text
        for first, _ in self._starts:
            if first in text:
                marked = self._at_end(self.inside(text))
                break
        if self._tail.match(marked):
            marked = GUARD + marked
        return text if len(marked) == len(text) else Guarded(marked)

    def _at_end(self, text: str) -> str:
        body = text.rstrip()
        if self._head.search(body, max(0, len(body) - self._longest)):
            return body + GUARD + text[len(body) :]
        return text

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return value

    def conversation(self, conversation: Conversation) -> Conversation:
        messages = [
            message.derived.get(self) or self._finished(message)
            for message in conversation.messages
        ]
        if conversation.continue_final_message and messages:
            messages[-1] = self._message(conversation.messages[-1], continued=True)
        wanted = conversation.response_format
        return replace(
            conversation,
            messages=tuple(messages),
            tools=tuple(
                [tool.derived.get(self) or self._tool(tool) for tool in conversation.tools]
            ),
            forced_tool=self.value(conversation.forced_tool),
            response_format=wanted
            and ResponseFormat(*self.value([wanted.schema, wanted.name, wanted.description])),
            options=self.value(conversation.options),
        )

    def _tool(self, tool: Tool) -> Tool:
        guarded = tool.derived[self] = Tool(self.value(tool.definition), tool.strict)
        return guarded

    def _finished(self, message: Message) -> Message:
        guarded = message.derived[self] = self._message(message, continued=False)
        return guarded

    def _message(self, message: Message, *, continued: bool) -> Message:
        text = self.text
        parts = [text(part) if isinstance(part, str) else part for part in message.parts]
        if (thought := inline_thought(message)) and (thought[3] or continued):
            opening, reasoning, closing, answer = thought.groups("")
            reasoning = _BETWEEN_THOUGHTS.sub("\n", reasoning)
            parts[0] = opening + text(reasoning) + closing + text(answer)
        calls = message.calls and tuple(map(self._call, message.calls))
        return Message(
            message.role,
            tuple(parts),
            message.reasoning and text(message.reasoning),
            calls,
            message.call_id and text(message.call_id),
            message.name and text(message.name),
        )

    def _call(self, call: ToolCall) -> ToolCall:
        text = self.text
        return ToolCall(
            text(call.id), text(call.name), text(call.arguments), self.value(call.values)
        )


def inline_thought(message: Message) -> re.Match[str] | None:
    """Reasoning that a client keeps at the start of an assistant's content, between real tags."""
    if message.role != "assistant" or message.reasoning or not message.parts:
        return None
    first = message.parts[0]
    return _INLINE_THOUGHT.fullmatch(first) if isinstance(first, str) else None


def keep_as_text(guard: Guard, text: str, render_harmless: Callable[[], str]) -> str:
    """The template's output, in which every control string that typed text made is guarded.

    The guard's marks do not survive every edit: deleting a character, or changing case, can make a
    control string out of text that held none. So a Jinja template's own control strings are marked
    instead, in its source, and no other in its output is trusted as it stands. A template may also
    put one together, as in `'<|' + role + '|>'`. Those that it writes for harmless text too are its
    own.
    """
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
