"""Learns how a template behaves by rendering small conversations with it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from tokenway.core.conversation import Conversation, Message, Tool, ToolCall
from tokenway.core.errors import InvalidRequest
from tokenway.parsers.output import Output
from tokenway.parsers.reasoning import ReasoningParser, Start
from tokenway.templates.base import Template

_QUESTION = Message("user", ("probe question",))
_ANSWER = Message("assistant", ("probe answer",))
_SYSTEM = Message("system", ("probe instruction",))
_TOOL = Tool(
    {
        "name": "probe_tool",
        "description": "probe description",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "A city."}},
            "required": ["city"],
        },
    }
)
_CALL = ToolCall.parse("a1B2c3D4e", _TOOL.name, '{"city": "Paris"}')
_LOOP = (
    Message("assistant", calls=(_CALL,)),
    Message("tool", ("probe result",), call_id=_CALL.id, name=_TOOL.name),
)


class Probes:
    def __init__(self, template: Template) -> None:
        self._template = template

    def _render(self, *messages: Message, **fields: Any) -> str:
        with suppress(InvalidRequest):
            return self._template.render(replace(Conversation(messages), **fields))
        return ""

    def two_turns(self) -> str:
        return self._render(_QUESTION, _ANSWER, _QUESTION)

    def writes_nothing(self) -> bool:
        """Whether a conversation comes out as no more than control tokens."""
        try:
            text = self._template.render(Conversation((_QUESTION,)))
        except InvalidRequest:
            return False
        return not self._template.files.vocabulary.control_pattern.sub("", text).strip()

    def with_tools(self) -> str:
        return self._render(_QUESTION, tools=(_TOOL,))

    def shows_tools(self) -> bool:
        return _TOOL.name in self.with_tools()

    def switches_thinking(self) -> bool:
        return self._render(_QUESTION, thinking=True) != self._render(_QUESTION, thinking=False)

    def always_thinks(self, parser: type[ReasoningParser]) -> bool:
        """Whether asking for no thinking fails, or still leaves an open thought or an effort."""
        vocabulary = self._template.files.vocabulary
        if not (text := self._render(_QUESTION, thinking=False)):
            return bool(self._render(_QUESTION))
        if parser.reasons and self._template.thinking.efforts and not self.switches_thinking():
            return True
        return parser(Output(vocabulary), Start(vocabulary.to_symbols(text))).thinking

    def system_problem(self) -> str | None:
        if not (text := self._render(_SYSTEM, _QUESTION)):
            return "The template refuses system messages."
        if _SYSTEM.text() not in text:
            return "The template drops system text."
        after_result = self._render(_SYSTEM, _QUESTION, *_LOOP, tools=(_TOOL,))
        if after_result and _SYSTEM.text() not in after_result:
            return "The template drops system text when the last message is not a user's."
        return None
