"""Items to messages. An assistant's reasoning, text and calls are separate items, but one turn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import get_args

from tokenway.core.adjustments import Adjustments, left_out_note
from tokenway.core.conversation import Gap, Message, Part, Role, ToolCall
from tokenway.protocols.attachments import (
    file_part,
    foreign_item,
    foreign_part,
    image_part,
    no_content,
    only_named,
)
from tokenway.protocols.responses import items
from tokenway.protocols.responses.ids import place_of
from tokenway.protocols.responses.items import Item
from tokenway.protocols.responses.request import ResponsesBody
from tokenway.protocols.responses.thoughts import unpack
from tokenway.protocols.responses.tools import TOOL_SEARCH, declared_by, flat_name
from tokenway.protocols.tools import INPUT, as_failure
from tokenway.protocols.unions import Foreign

_PREVIOUS = "previous_response_id"
_GONE = "It is not stored here."
_ROLES: dict[str, Role] = {**{role: role for role in get_args(Role)}, "function": "tool"}


def placed_items(body: ResponsesBody) -> Iterator[tuple[str, Item]]:
    """The whole history, each item with the field that brought it."""
    earlier, _, referenced = body.recalled
    own = [items.MessageItem(content=body.input)] if isinstance(body.input, str) else body.input
    for index, item in enumerate((*earlier, *own), -len(earlier)):
        found = referenced.get(item.id, item) if isinstance(item, items.Reference) else item
        yield _PREVIOUS if index < 0 else f"input[{index}]", found


@dataclass(slots=True)
class _Turn:
    """Lists, so that a turn of many items is not copied for each."""

    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    """The pieces of its last part. The model wrote them as one text, around its calls."""
    ends_in_message: bool = False

    def add(self, parts: Sequence[Part]) -> None:
        for index, part in enumerate(parts):
            if index or not isinstance(part, str):
                self._close_text()
            if isinstance(part, str):
                self.text.append(part)
            else:
                self.parts.append(part)

    def add_note(self, note: str) -> None:
        self._close_text()
        self.parts.append(note)

    def message(self) -> Message:
        self._close_text()
        thought = "".join(self.thoughts) or None
        return Message("assistant", tuple(self.parts), thought, tuple(self.calls))

    def _close_text(self) -> None:
        if self.text:
            self.parts.append("".join(self.text))
            self.text = []


class History:
    def __init__(self, adjustments: Adjustments) -> None:
        self._adjustments = adjustments
        self._messages: list[Message] = []
        self._open: _Turn | None = None

    def messages(self) -> list[Message]:
        self._close_turn()
        return self._messages

    def note_lost_start(self) -> None:
        self._adjustments.add(_PREVIOUS, "An earlier response of this chain is no longer stored.")
        self._append(Message("user", (left_out_note("the start of this dialogue", None, _GONE),)))

    def add(self, item: Item, place: str) -> None:
        match item:
            case items.MessageItem():
                self._add_message(item, place)
            case items.ReasoningItem():
                if thought := self._thought(item, place):
                    self._turn().thoughts.append(thought)
            case items.CallItem():
                self._turn().calls.append(_call(item))
            case items.ResultItem():
                parts = self._parts(item.output, place)
                self._append(Message("tool", parts, call_id=item.call_id, name=item.name or None))
            case items.SearchCallItem() if _is_the_clients(item):
                self._turn().calls.append(ToolCall.parse(item.call_id, TOOL_SEARCH, item.arguments))
            case items.SearchCallItem():
                self._add_foreign(item.model_dump(include={"type", "arguments"}), place)
            case items.ToolsItem(type="tool_search_output") if _is_the_clients(item):
                self._append(Message("tool", (_found_tools(item),), call_id=item.call_id))
            case items.Reference():
                self._add_lost(item.id, place)
            case Foreign():
                self._add_foreign(item.fields, place)

    def _turn(self) -> _Turn:
        turn = self._open = self._open or _Turn()
        turn.ends_in_message = False
        return turn

    def _close_turn(self) -> None:
        if self._open:
            self._messages.append(self._open.message())
        self._open = None

    def _append(self, message: Message) -> None:
        self._close_turn()
        self._messages.append(message)

    def _add_message(self, item: items.MessageItem, place: str) -> None:
        for block in item.tool_results or ():
            result = Message("tool", self._parts(block.content, place), call_id=block.tool_use_id)
            self._append(as_failure(result) if block.is_error else result)
        parts = self._parts(item.content, place)
        if item.tool_results and not parts:
            return
        if item.role != "assistant":
            if item.role not in _ROLES:
                self._adjustments.add(place, f"`{place}` has a role that no model knows.")
            role = _ROLES.get(item.role, "user")
            if role != "tool" and "content" not in item.model_fields_set:
                parts = (no_content(place, ""),)
            self._append(Message(role, parts, call_id=item.tool_call_id or None))
            return
        if self._open and self._open.ends_in_message:
            self._close_turn()
        turn = self._turn()
        turn.thoughts.append(item.reasoning_content)
        turn.calls += [ToolCall.parse(c.id, c.name, c.arguments) for c in item.tool_calls or ()]
        if "content" in item.model_fields_set:  # Templates tell null from an empty text.
            turn.add(parts)
        turn.ends_in_message = True

    def _add_lost(self, id: str, place: str) -> None:
        cause = f"`{place}` refers to an item that is not stored."
        note, stored = left_out_note("an earlier item", None, _GONE), place_of(id)
        if id.startswith(("rs_", "fc_")):  # A thought or a call needs no note.
            self._adjustments.add(place, cause)
        elif (stored and stored.is_input) or not (self._messages or self._open):
            gap = Gap(place, "message", cause, "Send the item itself.", note)
            self._append(Message("user", (gap,)))
        else:
            self._adjustments.add(place, cause)
            self._turn().add_note(note)

    def _add_foreign(self, item: dict[str, object], place: str) -> None:
        note = foreign_item(item, place, self._adjustments)
        if str(item["type"]).endswith(("_call", "_request", "_tools")):
            self._turn().add_note(note)
        else:
            self._append(Message("user", (note,)))

    def _thought(self, item: items.ReasoningItem, place: str) -> str:
        def text_of(content: items.Content) -> str:
            parts = self._parts(content, place)
            if not all(isinstance(part, str) for part in parts):
                self._adjustments.add(place, f"`{place}` has a thought that is not all text.")
            return Message("assistant", parts).text("")

        if text := text_of(item.content) or unpack(item.encrypted_content):
            return text
        if item.encrypted_content and text is None:
            self._adjustments.add(place, f"`{place}` has `encrypted_content` that cannot be read.")
        return text_of(item.summary)

    def _parts(self, content: items.Content, place: str) -> tuple[Part, ...]:
        if isinstance(content, str):
            return (content,)
        return tuple(self._part(part, place) for part in content)

    def _part(self, part: items.Part, place: str) -> Part:
        match part:
            case items.TextPart():
                return part.text
            case items.ImagePart() if part.image_url:
                return image_part(part.image_url, place)
            case items.ImagePart():
                return only_named("an image", part.file_id, place)
            case items.FilePart():
                source, name = part.file_data or part.file_url, part.filename or part.file_id
                return file_part(source, name or None, place)
        return foreign_part(part.fields, place, self._adjustments)


def _call(item: items.CallItem) -> ToolCall:
    id, name = item.call_id or item.id, item.name and flat_name(item.name, item.namespace)
    if item.type == "custom_tool_call":
        return ToolCall.of(id, name, {INPUT: item.input})
    return ToolCall.parse(id, name, item.arguments)


def _is_the_clients(search: items.SearchCallItem | items.ToolsItem) -> bool:
    return search.execution == "client" or (bool(search.call_id) and not search.execution)


def _found_tools(item: items.ToolsItem) -> str:
    """Their definitions join the request's tools."""
    names = [each.flat_name for tool in item.tools or () for each in declared_by(tool) if each]
    return f"These tools can now be called: {', '.join(names)}." if names else "No tool was found."
