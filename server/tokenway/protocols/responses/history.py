"""Items to messages and tools. An assistant's reasoning, text and calls are items of one turn."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import count, pairwise
from typing import Annotated, Any

from pydantic import GetPydanticSchema

from tokenway.core.adjustments import Adjustments, left_out_note
from tokenway.core.conversation import Gap, Message, ToolCall
from tokenway.protocols.content import foreign_item, parts_of
from tokenway.protocols.fields import Items
from tokenway.protocols.loose import Foreign
from tokenway.protocols.responses import items
from tokenway.protocols.responses.compaction import Compaction
from tokenway.protocols.responses.ids import place_of
from tokenway.protocols.responses.items import (
    CompactionItem,
    Item,
    ToolsItem,
    ToolsUpdate,
    UpdateItem,
)
from tokenway.protocols.responses.tools import (
    TOOL_SEARCH,
    AnyTool,
    Declared,
    ToolName,
    check_repeated_descriptions,
    declared_by,
)
from tokenway.protocols.seen_items import Reused, Validate, if_unadjusted
from tokenway.protocols.turns import AssistantsTurn

PREVIOUS = "previous_response_id"
_GONE = "It is not stored here."
_RESULTS = ("function_call_output", "custom_tool_call_output")
_ALL = ("all", "")
_CHANGES = (ToolsItem, UpdateItem, CompactionItem)


class Exchange:
    """A user's message or a tool's result, with the items up to the next. No turn spans two."""

    def __init__(self, members: list[Item]) -> None:
        self.items = members
        self.has_references = items.Reference in map(type, members)

    @cached_property
    def unadjusted(self) -> tuple[Message, ...] | None:
        """Also None if it needs the store, or changes the tools, the options or the past."""

        def convert(adjustments: Adjustments) -> list[Message]:
            history = History(adjustments)
            for item in self.items:
                history.add(item, "")
            return history.messages()

        has_changes = any(isinstance(item, _CHANGES) for item in self.items)
        return None if has_changes or self.has_references else if_unadjusted(convert)


def opens_exchange(sent: Any) -> bool:
    if not isinstance(sent, dict):
        return False
    kind = sent.get("type")
    return kind in _RESULTS or (kind in (None, "message") and sent.get("role") == "user")


class _ByExchange(Reused):
    def units(self, sent: list[Any]) -> Iterable[Any]:
        return [sent[start:end] for start, end in self._spans(sent)]

    def one(self, unit: Any, validate: Validate) -> Exchange:
        return Exchange(validate(unit))

    def all(self, sent: Any, validate: Validate) -> list[Exchange]:
        members = validate(sent)
        return [Exchange(members[start:end]) for start, end in self._spans(sent)]

    @staticmethod
    def _spans(sent: list[Any]) -> Iterable[tuple[int, int]]:
        starts = [index for index, item in enumerate(sent) if not index or opens_exchange(item)]
        return pairwise([*starts, len(sent)])


Exchanges = Annotated[
    list[Exchange],
    GetPydanticSchema(lambda _, schema_of: schema_of.generate_schema(Items[Item])),
    _ByExchange(8),
]
"""It is sent as a flat list of items."""


class History:
    def __init__(self, adjustments: Adjustments) -> None:
        self._adjustments = adjustments
        self._messages: list[Message] = []
        self._open: AssistantsTurn | None = None
        self._ends_in_message = False
        self._compaction: tuple[Compaction, int] | None = None
        """The last one, which has taken in any other, and the number of messages before it."""
        self.has_lost_start = False
        """Whether there were earlier items. A summary makes up for them."""

    def messages(self) -> list[Message]:
        self.extend(())
        if self._compaction:
            compaction, count = self._compaction
            return compaction.between(self._messages[:count], self._messages[count:])
        if not self.has_lost_start:
            return self._messages
        self._adjustments.add(PREVIOUS, "An earlier response of this chain is no longer stored.")
        note = left_out_note("the start of this dialogue", None, _GONE)
        return [Message("user", (note,)), *self._messages]

    def extend(self, messages: Iterable[Message]) -> None:
        """They end the assistant's turn, if one is open."""
        if self._open:
            self._messages.append(self._open.message())
            self._open = None
        self._messages += messages

    def add(self, item: Item, place: str) -> None:
        match item:
            case items.MessageItem(role="assistant"):
                self._add_answer(*item.messages(place, self._adjustments))
            case items.MessageItem():
                self.extend(item.messages(place, self._adjustments))
            case items.ReasoningItem():
                if thought := item.thought(place, self._adjustments):
                    self._turn().thoughts.append(thought)
            case items.CallItem():
                self._turn().calls.append(item.call())
            case items.ResultItem():
                parts = parts_of(item.output, place, self._adjustments)
                self.extend([Message("tool", parts, call_id=item.call_id, name=item.name or None)])
            case items.SearchCallItem(is_the_clients=True):
                self._turn().calls.append(ToolCall.parse(item.call_id, TOOL_SEARCH, item.arguments))
            case items.SearchCallItem():
                self._add_foreign(item.model_dump(include={"type", "arguments"}), place)
            case ToolsItem(type="tool_search_output", is_the_clients=True):
                self.extend([Message("tool", (_found_tools(item),), call_id=item.call_id)])
            case CompactionItem():
                self._add_compaction(item, place)
            case items.Reference():
                self._add_lost(item.id, place)
            case Foreign():
                self._add_foreign(item.fields, place)

    def _turn(self) -> AssistantsTurn:
        turn = self._open = self._open or AssistantsTurn()
        self._ends_in_message = False
        return turn

    def _add_answer(self, answer: Message) -> None:
        if self._ends_in_message:
            self.extend(())
        turn = self._turn()
        turn.thoughts.append(answer.reasoning or "")
        turn.calls += answer.calls
        turn.add(answer.parts, goes_on=True)
        self._ends_in_message = True

    def _add_note(self, note: str) -> None:
        turn = self._turn()
        turn.add([note])
        turn.close_text()

    def _add_compaction(self, item: CompactionItem, place: str) -> None:
        self.extend(())
        if item.compaction:
            self._compaction = item.compaction, len(self._messages)
        else:
            self._adjustments.add(place, f"`{place}` is a compaction that cannot be read here.")
            note = left_out_note("a summary of the dialogue so far", None, "It cannot be read.")
            self.extend([Message("user", (note,))])

    def _add_lost(self, id: str, place: str) -> None:
        cause = f"`{place}` refers to an item that is not stored."
        note, stored = left_out_note("an earlier item", None, _GONE), place_of(id)
        is_first = not (self._messages or self._open or self._compaction or self.has_lost_start)
        if id.startswith(("rs_", "fc_")):  # A thought or a call needs no note.
            self._adjustments.add(place, cause)
        elif (stored and stored.is_input) or is_first:
            gap = Gap(place, "message", cause, "Send the item itself.", note)
            self.extend([Message("user", (gap,))])
        else:
            self._adjustments.add(place, cause)
            self._add_note(note)

    def _add_foreign(self, item: dict[str, object], place: str) -> None:
        note = foreign_item(item, place, self._adjustments)
        if str(item["type"]).endswith(("_call", "_request", "_tools")):
            self._add_note(note)
        else:
            self.extend([Message("user", (note,))])


def _found_tools(item: ToolsItem) -> str:
    """Their definitions join the request's tools."""
    names = [each.flat_name for tool in item.tools or () for each in declared_by(tool) if each]
    return f"These tools can now be called: {', '.join(names)}." if names else "No tool was found."


class ActiveTools:
    """A tool replaces any earlier one of its name."""

    def __init__(self, tools: Sequence[AnyTool], adjustments: Adjustments) -> None:
        self._adjustments = adjustments
        self._defined: dict[str, Declared] = {}
        self._switches: dict[tuple[str, str], tuple[int, bool]] = {_ALL: (0, False)}
        """When a tool, a namespace or all were last switched, and whether on. The latest holds."""
        self._clock = count(1)
        self.has_hosted = False
        functions = sum(self._define(tool, f"tools[{index}]") for index, tool in enumerate(tools))
        if functions > len(self._defined):
            adjustments.add("tools", "Two tools have the same name.")

    def add(self, item: Item, place: str) -> None:
        if isinstance(item, ToolsItem):
            for tool in item.tools or ():
                self._define(tool, place)
        elif isinstance(item, UpdateItem) and item.tools:
            self._update(item.tools, place)

    def tools(self) -> dict[str, Declared]:
        tools = {name: tool for name, tool in self._defined.items() if self._is_on(tool)}
        check_repeated_descriptions(tools.values())
        return tools

    def _is_on(self, tool: Declared) -> bool:
        return max(self._switches[key] for key in (_ALL, *_keys_of(tool)))[1]

    def _switch(self, key: tuple[str, str], *, is_on: bool) -> None:
        self._switches[key] = (next(self._clock), is_on)

    def _define(self, tool: AnyTool, place: str) -> int:
        """Returns how many functions the model sees for it."""
        members = declared_by(tool)
        if None in members:
            self.has_hosted = True
            self._adjustments.add(place, f"`{place}` has a tool that the server would have to run.")
        functions = list(filter(None, members))
        for declared in functions:
            self._defined[declared.flat_name] = declared
            own, *namespace = _keys_of(declared)
            self._switch(own, is_on=True)
            for key in namespace:
                self._switches.setdefault(key, (0, False))
        return len(functions)

    def _update(self, update: ToolsUpdate, place: str) -> None:
        if update.replace is not None:
            self._switch(_ALL, is_on=False)
        for reference in update.remove or ():
            self._switch(_key_of(reference), is_on=False)
        for entry in (*(update.replace or ()), *(update.add or ())):
            if entry.definition:
                self._define(entry.definition, place)
            elif entry.reference and _key_of(entry.reference) in self._switches:
                self._switch(_key_of(entry.reference), is_on=True)
            else:
                self._adjustments.add(place, f"`{place}` names a tool that has no definition.")


def _keys_of(tool: Declared) -> list[tuple[str, str]]:
    namespace = [("namespace", tool.namespace.name)] if tool.namespace else []
    return [("tool", tool.flat_name), *namespace]


def _key_of(reference: ToolName) -> tuple[str, str]:
    return "namespace" if reference.type == "namespace" else "tool", reference.flat_name
