"""The tools that are in force at the end of a history."""

from collections.abc import Sequence
from itertools import count

from tokenway.core.adjustments import Adjustments
from tokenway.protocols.responses.items import Item, ToolsItem, ToolsUpdate, UpdateItem
from tokenway.protocols.responses.tools import (
    AnyTool,
    Declared,
    ToolName,
    check_repeated_descriptions,
    declared_by,
)

_ALL = ("all", "")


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
