"""Any Hugging Face Jinja template.

The text is that of `apply_chat_template`. Templates disagree on the shapes that they accept, so
each is tried at start-up to see which it needs.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jinja2 import TemplateSyntaxError

from tokenway.core.conversation import Conversation, Image, Json, Message, Tool, ToolCall
from tokenway.core.errors import InvalidRequest, SetupError
from tokenway.templates.base import Template
from tokenway.templates.dates import prompt_date
from tokenway.templates.history import fold_late_instructions, sort_results
from tokenway.templates.sandbox import ChatEnvironment
from tokenway.tokens.files import ModelFiles
from tokenway.tokens.guard import Guarded, inline_thought
from tokenway.tokens.marks import GUARD, OWN, unguard
from tokenway.tokens.provenance import keep_as_text, without_typed_text

_RESERVED = {"messages", "tools", "add_generation_prompt", "chat_template", "strftime_now"}
_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


@dataclass(frozen=True)
class _Needs:
    content_lists: bool = False
    empty_content: bool = False
    """An empty string in place of null content beside calls."""
    string_arguments: bool = False
    short_ids: bool = False
    """Mistral's models were trained on call ids of nine letters and digits."""
    one_system_message: bool = False


class JinjaTemplate(Template):
    keeps_text = True

    def __init__(self, files: ModelFiles, source: str | None = None) -> None:
        super().__init__(files)
        own = files.templates if source is None else {"default": source}
        if "default" not in own:
            raise SetupError(f"{files.name} has no Jinja template.")
        self.source = own["default"]
        self._special_tokens = {
            name: self._own(text) if isinstance(text, str) else list(map(self._own, text))
            for name, text in files.special_tokens.items()
        }
        try:
            self._template = ChatEnvironment().with_marked_text(self.source, self._own)
        except TemplateSyntaxError as error:
            raise SetupError(f"Chat template, line {error.lineno}: {error.message}") from None
        self._for_tools = JinjaTemplate(files, own["tool_use"]) if "tool_use" in own else None
        self._pairs_by_id = "tool_call_id" in self.source
        self._needs = self._find_needs()
        self.takes_images = files.is_vision_model and self._writes_images()

    @classmethod
    def recognise(cls, files: ModelFiles) -> str | None:
        return "the model comes with it" if "default" in files.templates else None

    def render(self, conversation: Conversation) -> str:
        if conversation.tools and self._for_tools:
            return self._for_tools.render(conversation)
        for name in (_RESERVED | self.files.special_tokens.keys()) & conversation.options.keys():
            raise InvalidRequest(f"A request cannot set `{name}`.", f"chat_template_kwargs.{name}")
        return keep_as_text(
            self.files.guard,
            self._render(conversation, self._needs),
            lambda: self._render(without_typed_text(conversation), self._needs),
        )

    def _own(self, text: str) -> str:
        return self.files.guard.inside(text, OWN)

    def _with_own_thought_tags(self, message: Message) -> Message:
        """The guard has left only those two control strings of a message as they were."""
        if not (thought := inline_thought(message)):
            return message
        return replace(message, parts=(self._own(thought[0]), *message.parts[1:]))

    def _render(self, conversation: Conversation, needs: _Needs) -> str:
        messages: Sequence[Message] = conversation.messages
        if not self._pairs_by_id:
            messages = sort_results(messages)
        if needs.one_system_message:
            messages = fold_late_instructions(messages)
        tools = [{"type": "function", "function": tool.definition} for tool in conversation.tools]
        variables = {
            **self._special_tokens,
            "documents": None,
            **conversation.options,
            "messages": [_as_dict(self._with_own_thought_tags(m), needs) for m in messages],
            "tools": tools or None,
            "add_generation_prompt": conversation.add_generation_prompt,
            "strftime_now": prompt_date(conversation).strftime,
        }
        if conversation.thinking is not None:
            variables["thinking"] = variables["enable_thinking"] = conversation.thinking
        if conversation.effort:
            variables["reasoning_effort"] = conversation.effort
        try:
            return self._template.render(variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = unguard(str(error)).encode(errors="ignore").decode()
            raise InvalidRequest(f"The chat template refused: {cause}", "messages") from None

    def _try(self, needs: _Needs, *messages: Message, tools: tuple[Tool, ...] = ()) -> str:
        try:
            return self._render(Conversation(messages, tools), needs).replace(OWN, "")
        except InvalidRequest:
            return ""

    def _find_needs(self) -> _Needs:
        first, second = Message("user", ("probe-one",)), Message("user", ("probe-two",))
        needs = _Needs(short_ids="[TOOL_CALLS]" in self.source)
        if "probe-one" not in self._try(needs, first):
            lists = replace(needs, content_lists=True)
            needs = lists if "probe-one" in self._try(lists, first) else needs

        answer, note = Message("assistant", ("probe-answer",)), Message("system", ("probe-note",))
        in_place = re.search(
            "probe-answer.*probe-note", self._try(needs, first, answer, note, second), re.DOTALL
        )
        needs = replace(needs, one_system_message=not in_place)

        tool = Tool({"name": "f", "description": "", "parameters": {"type": "object"}})
        call = Message("assistant", calls=(ToolCall.parse("a1B2c3D4e", "f", '{"x": "probe-x"}'),))
        result = Message("tool", ("1",), call_id="a1B2c3D4e", name="f")
        for string_arguments in (False, True):
            for empty_content in (False, True):
                shape = replace(
                    needs, string_arguments=string_arguments, empty_content=empty_content
                )
                if "probe-x" in self._try(shape, first, call, result, tools=(tool,)):
                    return shape
        return replace(needs, empty_content=True)

    def _writes_images(self) -> bool:
        def controls(*parts: str | Image) -> int:
            text = self._try(self._needs, Message("user", parts))
            return len(self.files.vocabulary.control_pattern.findall(text))

        return controls(Image(""), "a") > controls("a")


def _call_id(id: str, needs: _Needs) -> str:
    if not needs.short_ids or _SHORT_ID.fullmatch(id):
        return id
    return hashlib.sha256(unguard(id).encode()).hexdigest()[:9]


def _as_dict(message: Message, needs: _Needs) -> Json:
    fields: Json = {"role": "system" if message.role == "developer" else message.role}
    if needs.content_lists or any(isinstance(part, Image) for part in message.parts):
        fields["content"] = [
            {"type": "image"} if isinstance(part, Image) else {"type": "text", "text": part}
            for part in message.parts
        ]
    elif message.parts or not message.calls or needs.empty_content:
        fields["content"] = Guarded(text) if GUARD in (text := message.text()) else text
    if message.reasoning is not None:
        for name in ("reasoning_content", "reasoning", "thinking"):
            fields[name] = message.reasoning
    if message.calls:
        fields["tool_calls"] = [
            {
                "id": _call_id(call.id, needs),
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": call.arguments if needs.string_arguments else call.values,
                },
            }
            for call in message.calls
        ]
    if message.call_id is not None:
        fields["tool_call_id"] = _call_id(message.call_id, needs)
    if message.name is not None:
        fields["name"] = message.name
    return fields
