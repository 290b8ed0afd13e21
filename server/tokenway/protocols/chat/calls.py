"""A choice's calls in the form of the request's tools: functions, custom tools, or `functions`."""

from collections.abc import Iterator, Sequence

from tokenway.core.conversation import Json
from tokenway.core.events import Call, CallArguments, CallStart
from tokenway.protocols.chat.request import ChatBody
from tokenway.protocols.chat.tools import CustomTool
from tokenway.protocols.tools import custom_input


class CallForms:
    def __init__(self, body: ChatBody) -> None:
        self._is_legacy = body.wants_function_call
        self._custom = {tool.custom.name for tool in body.tools if isinstance(tool, CustomTool)}
        self.is_usual = not (self._is_legacy or self._custom)
        self._held: dict[int, tuple[int, list[str]]] = {}
        """By choice, the custom call that is open. Its input is known once its JSON has ended."""

    def finish_reason(self, reason: str | None) -> str | None:
        return "function_call" if self._is_legacy and reason == "tool_calls" else reason

    def whole(self, calls: Sequence[Call]) -> Json:
        """The fields of a message."""
        if self._is_legacy:
            return {"function_call": {"name": calls[0].name, "arguments": calls[0].arguments}}
        return {"tool_calls": [self._call(call.id, call.name, call.arguments) for call in calls]}

    def _call(self, id: str, name: str, arguments: str) -> Json:
        if name in self._custom:
            custom = {"name": name, "input": custom_input(arguments)}
            return {"id": id, "type": "custom", "custom": custom}
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def changes(self, choice: int, event: CallStart | CallArguments) -> Iterator[Json]:
        """The deltas of a stream."""
        if isinstance(event, CallArguments):
            if choice in self._held:
                self._held[choice][1].append(event.text)
            else:
                yield self.arguments(event.index, event.text)
        elif self._is_legacy:
            yield {"function_call": {"name": event.name, "arguments": ""}}
        else:
            yield from self.release(choice)
            if event.name in self._custom:
                self._held[choice] = event.index, []
            yield {"tool_calls": [{"index": event.index, **self._call(event.id, event.name, "")}]}

    def arguments(self, index: int, text: str) -> Json:
        if self._is_legacy:
            return {"function_call": {"arguments": text}}
        return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}

    def release(self, choice: int) -> Iterator[Json]:
        if choice in self._held:
            index, pieces = self._held.pop(choice)
            custom = {"input": custom_input("".join(pieces))}
            yield {"tool_calls": [{"index": index, "custom": custom}]}
