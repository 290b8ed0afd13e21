"""Kimi K3, which frames plain tag names in tokens, and has a Python encoder for a template.

    <|open|>message role="user"<|sep|>Hi<|close|>message<|sep|><|end_of_msg|>
    <|open|>message role="assistant"<|sep|><|open|>think<|sep|>

It follows Moonshot's `encoding_k3.py`. The fixed texts are Moonshot's (Kimi K3 License).
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tokenway.core.conversation import Conversation, Message, ToolCall
from tokenway.core.errors import InvalidRequest
from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser
from tokenway.templates.base import Template
from tokenway.templates.history import in_call_order, lift_inline_thought, result_runs
from tokenway.templates.thinking import ThinkingControls
from tokenway.tokens.files import ModelFiles

REASONING = reasoning_parser(
    ReasoningFormat(
        thought="<|open|>think<|sep|>{reasoning}<|close|>think<|sep|>",
        answer="<|open|>response<|sep|>{content}<|close|>response<|sep|>",
        ending="<|close|>message<|sep|>",
        keeps_newlines=True,
    )
)

CALLS = call_parser(
    CallFormat(
        shape="tagged",
        block="<|open|>tools<|sep|>{calls}<|close|>tools<|sep|>",
        call='<|open|>call tool="{name}" index="{index}"<|sep|>{arguments}<|close|>call<|sep|>',
        argument='<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
        types={"string": "string"},
        escapes={"&": "&amp;", '"': "&quot;"},
    )
)

_END = "<|end_of_msg|>"
_MARKERS = ("<|open|>", "<|close|>", "<|sep|>", _END)
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICES = {
    "required": "You MUST call tools in the next message.",
    "none": "You MUST NOT call any tools in the next message.",
}
_RAW_JSON = (
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional "
    "formatting."
)
_SCHEMA = "The JSON data must match the following schema:\n```json\n{}\n```"
_TYPES = {bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}

_sorted_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode


class KimiK3(Template):
    keeps_text = True
    yields_to_jinja = True
    stop_strings = (_END,)
    reasoning_parser = tool_call_parser = "kimi_k3"
    thinking = ThinkingControls(
        on={"thinking": True},
        off={"thinking": False},
        efforts={level: {"thinking_effort": level} for level in ("low", "high", "max")},
    )

    @classmethod
    def recognise(cls, files: ModelFiles) -> str | None:
        has_markers = all(marker in files.vocabulary for marker in _MARKERS)
        if has_markers and files.config.get("model_type") == "kimi_k3":
            return "the architecture is kimi_k3 and the vocabulary has its tags"
        return None

    def render(self, conversation: Conversation) -> str:
        thinking = conversation.thinking is not False
        pieces = []
        if conversation.tools:
            tools = [{"type": "function", "function": t.definition} for t in conversation.tools]
            text = _TOOLS.format(_sorted_json(tools))
            pieces.append(_message("system", text, type="tool-declare"))
        if thinking:
            text = _EFFORT.format(self._effort(conversation))
            pieces.append(_message("system", text, type="thinking-effort"))
        pieces += _history(conversation.messages, thinking)
        pieces += _demands(conversation)
        if conversation.add_generation_prompt:
            pieces += [
                _open("message", role="assistant"),
                _open("think" if thinking else "response"),
            ]
        return "".join(pieces)

    def _effort(self, conversation: Conversation) -> str:
        # A value that names a level has become the conversation's effort by now.
        if conversation.options.get("thinking_effort") is not None:
            param = "chat_template_kwargs.thinking_effort"
            raise InvalidRequest(f"`{param}` must be low, high or max.", param)
        return self.thinking.nearest_effort(conversation.effort or "max")


def _open(tag: str, **attributes: str | None) -> str:
    escaped = (
        (name, value.replace("&", "&amp;").replace('"', "&quot;"))
        for name, value in attributes.items()
        if value is not None
    )
    return f"<|open|>{tag}" + "".join(f' {name}="{value}"' for name, value in escaped) + "<|sep|>"


def _element(tag: str, body: str, **attributes: str | None) -> str:
    return f"{_open(tag, **attributes)}{body}<|close|>{tag}<|sep|>"


def _message(role: str, body: str, **attributes: str | None) -> str:
    return _element("message", body, role=role, **attributes) + _END


def _argument(key: str, value: Any) -> str:
    if isinstance(value, str):
        return _element("argument", value, key=key, type="string")
    kind = "null" if value is None else _TYPES[type(value)]
    return _element("argument", json.dumps(value, ensure_ascii=False), key=key, type=kind)


def _call(index: int, call: ToolCall) -> str:
    if call.is_broken:
        body = _element("json", call.arguments, type="object")
    else:
        body = "".join(_argument(key, value) for key, value in call.values.items())
    return _element("call", body, tool=call.name, index=str(index))


def _assistant(message: Message, thinking: bool) -> str:
    message = lift_inline_thought(message)
    reasoning = message.reasoning or ""
    body = _element("think", reasoning if reasoning.strip() else "") if thinking else ""
    body += _element("response", message.text(""))
    if message.calls:
        body += _element("tools", "".join(_call(*each) for each in enumerate(message.calls, 1)))
    return _message("assistant", body, name=message.name or None)


def _results(results: list[Message], calls: Sequence[ToolCall], earlier: int) -> Iterator[str]:
    """A result has no id in the prompt, only its tool's name and its place."""
    names: dict[str | None, str] = {call.id: call.name for call in calls}
    by_id = len(names) == len(calls) and all(result.call_id in names for result in results)
    for place, result in enumerate(in_call_order(results, calls), earlier):
        by_place = calls[place].name if place < len(calls) else None
        if not (name := names[result.call_id] if by_id else result.name or by_place):
            raise InvalidRequest("A tool result's id matches no call.", "messages")
        yield _message("tool", result.text(""), tool=name, index=str(place + 1))


def _history(messages: Sequence[Message], thinking: bool) -> Iterator[str]:
    answered = 0
    for run, calls in result_runs(messages):
        if calls is not None:
            yield from _results(run, calls, answered)
            answered += len(run)
            continue
        for message in run:
            if message.role == "assistant":
                yield _assistant(message, thinking)
                answered = 0
            else:
                role = "system" if message.is_instruction else "user"
                yield _message(role, message.text(""), name=message.name or None)


def _demands(conversation: Conversation) -> Iterator[str]:
    """The format has no words for a tool that is demanded by name."""
    choice = conversation.tool_choice
    if conversation.tools and choice in _TOOL_CHOICES and not conversation.forced_tool:
        text = f"The system is invoked with `tool_choice={choice}`.\n{_TOOL_CHOICES[choice]}"
        yield _message("system", text, type="tool-choice")
    if wanted := conversation.response_format:
        kind = "json_object" if wanted.schema is None else "json_schema"
        text = f"The system is invoked with `response_format={kind}`.\n{_RAW_JSON}"
        if wanted.schema is not None:
            text += "\n" + _SCHEMA.format(_sorted_json(wanted.schema))
        yield _message("system", text, type="response-format")
