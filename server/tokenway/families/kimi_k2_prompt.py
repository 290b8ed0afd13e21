"""What Kimi K2's templates expect of their caller.

    <|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>{"city": "Paris"}

A call's name is written only as a part of its id. From K2.5 on, tools are declared in TypeScript,
which Moonshot's tokenizer class makes and hands to the template.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tokenway.core.conversation import Conversation, Json, Message, ToolCall
from tokenway.families.kimi_typescript import Inexpressible, declarations
from tokenway.templates.conventions import Convention
from tokenway.tokens.vocabulary import Vocabulary

_ARGUMENTS = "<|tool_call_argument_begin|>"


def _has_own_id(call: ToolCall) -> bool:
    head, _, number = call.id.rpartition(":")
    return head == f"functions.{call.name}" and number.isascii() and number.isdigit()


def _numbered(calls: tuple[ToolCall, ...], first: int) -> tuple[ToolCall, ...]:
    """Ids that the model could have written stay, whatever their numbers."""
    if all(map(_has_own_id, calls)) and len({call.id for call in calls}) == len(calls):
        return calls
    return tuple(
        replace(call, id=f"functions.{call.name}:{number}")
        for number, call in enumerate(calls, first)
    )


class NumberedCallIds(Convention):
    finding = ("past call ids", "functions.NAME:N")

    def applies(self, source: str, vocabulary: Vocabulary) -> bool:
        return _ARGUMENTS in source and _ARGUMENTS in vocabulary

    def messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        renamed: list[Message] = []
        # Some clients give every call the same id. Its results then follow the order of the calls.
        new_ids: dict[str | None, deque[str]] = {}
        count = 0
        for message in messages:
            if message.calls:
                calls = _numbered(message.calls, count)
                count += len(calls)
                new_ids |= {call.id: deque() for call in message.calls}
                for old, new in zip(message.calls, calls, strict=True):
                    new_ids[old.id].append(new.id)
                message = replace(message, calls=calls)
            elif ids := new_ids.get(message.call_id):
                message = replace(message, call_id=ids.popleft() if len(ids) > 1 else ids[0])
            renamed.append(message)
        return renamed


def _with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value)}
    return list(map(_with_sorted_keys, value)) if isinstance(value, list) else value


class TypeScriptTools(Convention):
    finding = ("tool declarations", "TypeScript, or JSON for a schema that it cannot express")

    def applies(self, source: str, vocabulary: Vocabulary) -> bool:
        return "tools_ts_str" in source

    def variables(self, conversation: Conversation) -> Json:
        if not conversation.tools:
            return {}
        functions = [_with_sorted_keys(tool.definition) for tool in conversation.tools]
        variables: Json = {"tools": [{"function": f, "type": "function"} for f in functions]}
        with suppress(Inexpressible):  # The template then writes JSON, as it does for Moonshot.
            variables["tools_ts_str"] = declarations(functions)
        return variables
