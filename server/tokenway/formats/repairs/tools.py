"""Tools and past calls as text, for a template that does not write them."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenway.core.conversation import Conversation, Json, Message, Tool, ToolCall
from tokenway.formats.repairs.roles import with_messages
from tokenway.grammars.lookup import TYPE_NAMES
from tokenway.parsers.declarations import PLACEHOLDER, CallFormat
from tokenway.tokens.guard import Guard
from tokenway.tokens.marks import OWN

PLAIN_CALLS = CallFormat(
    shape="json-object",
    lead="\n",
    call='<tool_call>\n{"name": "{name}", "arguments": {arguments}}\n</tool_call>',
    separator="\n",
)
"""What a model is asked to write if it has no format of its own."""
_EXAMPLE = ToolCall.of("a1B2c3D4e", "TOOL_NAME", {"PARAMETER": "VALUE"})
_TOOLS = (
    "## Tools\n\nYou can call these tools, whose parameters are given in JSON Schema:\n\n{tools}"
)
_HOW_TO_CALL = (
    "\n\nTo call one, write exactly this form, with the tool's name and arguments, and end your "
    "turn. The result will follow.\n\n"
)

_json = json.JSONEncoder(ensure_ascii=False).encode


class CallWriter:
    """Writes calls as the model would. Only the format's own control strings become tokens."""

    def __init__(self, form: CallFormat, guard: Guard) -> None:
        self._form = form
        self._guard = guard

    def block(self, calls: Sequence[ToolCall]) -> str:
        form = self._form
        written = (
            self._fill(
                form.call, name=call.name, id=call.id, index=str(at), arguments=self._body(call)
            )
            for at, call in enumerate(calls)
        )
        return self._fill(form.block, calls=self._fill(form.separator).join(written))

    def _fill(self, pattern: str, **values: str) -> str:
        marked = (
            values.get(part[1:-1], "") if place % 2 else self._guard.inside(part, OWN)
            for place, part in enumerate(PLACEHOLDER.split(pattern))
        )
        return "".join(marked)

    def _body(self, call: ToolCall) -> str:
        if self._form.argument:
            return self._arguments(list(call.values.items()))
        return _json(call.values) if call.is_broken else call.arguments

    def _arguments(self, items: list[tuple[str, Any]]) -> str:
        form = self._form
        written = (
            self._fill(form.argument, key=key, type=self._type(value), value=self._value(value))
            for key, value in items
        )
        return self._fill(form.argument_separator).join(written)

    def _type(self, value: Any) -> str:
        types: Json = {**self._form.types}  # type: ignore[dict-item]
        name = TYPE_NAMES[type(value)].replace("integer", "number")
        return str(types.get(name, types.get("other", name)))

    def _value(self, value: Any) -> str:
        form = self._form
        if form.shape == "literal":
            return self._literal(value)
        if form.shape == "nested-tags" and isinstance(value, dict):
            return self._arguments(list(value.items()))
        if form.shape == "nested-tags" and isinstance(value, list):
            return self._arguments([(form.item, item) for item in value])
        if isinstance(value, str) and form.values != "json":
            return value
        return _python(value) if form.values == "python" else _json(value)

    def _literal(self, value: Any) -> str:
        if not self._form.string:
            return _python(value)
        if isinstance(value, str):
            return self._fill(self._form.string, value=value)
        if isinstance(value, dict):
            return f"{{{self._arguments(list(value.items()))}}}"
        if isinstance(value, list):
            return f"[{self._form.argument_separator.join(map(self._literal, value))}]"
        return _json(value)

    def calls_as_text(self, conversation: Conversation) -> Conversation:
        messages = conversation.messages
        return with_messages(conversation, (self._as_text(m) if m.calls else m for m in messages))

    def calls_after_text(self, conversation: Conversation) -> Conversation:
        """For a template that writes calls, but drops the text beside them."""
        written = (
            self._as_text(message) if message.calls and message.text().strip() else message
            for message in conversation.messages
        )
        return with_messages(conversation, written)

    def _as_text(self, message: Message) -> Message:
        lead = self._form.lead if message.text() else ""
        return replace(message.with_more((self.block(message.calls),), lead), calls=())


def _python(value: Any) -> str:
    """Not `repr`, which would spell out the guard's marks."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_json(k)}: {_python(v)}' for k, v in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_python, value))}]"
    return _json(value) if isinstance(value, str) else repr(value)


def tools_as_text(conversation: Conversation, writer: CallWriter | None) -> Conversation:
    """After the instructions. There is no writer if no call could be read."""
    if not conversation.callable_tools:
        return conversation
    text = _TOOLS.format(tools="\n".join(_json(tool.definition) for tool in conversation.tools))
    if writer:
        text += _HOW_TO_CALL + writer.block([_EXAMPLE])
    first, *rest = messages = conversation.messages
    if first.is_instruction:
        messages = (first.with_more((text,), "\n\n"), *rest)
    else:
        messages = (Message("system", (text,)), *messages)
    return replace(conversation, messages=messages, tools=())


def complete_tools(conversation: Conversation) -> Conversation:
    """For a template that counts on the keys that a client may leave out."""

    def completed(tool: Tool) -> Tool:
        parameters = {"type": "object", "properties": {}} | (tool.parameters or {})
        if "description" in tool.definition and parameters == tool.parameters:
            return tool
        fields = {"description": tool.definition.get("description", ""), "parameters": parameters}
        return replace(tool, definition=tool.definition | fields)

    tools = tuple(map(completed, conversation.tools))
    return conversation if tools == conversation.tools else replace(conversation, tools=tools)
