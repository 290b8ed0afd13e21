"""Any Hugging Face Jinja template.

The text is that of `apply_chat_template`. Templates disagree on the shapes and the variables that
they accept, so each is tried at start-up to see which it needs.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jinja2 import TemplateSyntaxError

from tokenway.core.conversation import Conversation, Image, Json, Message, Tool, ToolCall
from tokenway.core.errors import InvalidRequest, SetupError
from tokenway.templates.base import Template, prompt_date
from tokenway.templates.history import fold_late_instructions, sort_results
from tokenway.templates.sandbox import ChatEnvironment, string_constants, variable_names
from tokenway.templates.thinking import TextSwitch, find_controls, find_text_switch
from tokenway.tokens.files import ModelFiles
from tokenway.tokens.guard import Guarded, inline_thought, keep_as_text, without_typed_text
from tokenway.tokens.marks import GUARD, OWN, unguard
from tokenway.tokens.vocabulary import Vocabulary

_FIRST, _SECOND = Message("user", ("probe-one",)), Message("user", ("probe-two",))
_ANSWER = Message("assistant", ("probe-answer",))
_TOOL = Tool({"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}})
_CALL = Message("assistant", calls=(ToolCall.parse("a1B2c3D4e", "f", '{"x": "probe-x"}'),))
_RESULT = Message("tool", ("1",), call_id="a1B2c3D4e", name="f")
_THOUGHT = "probe-thought"
_PRINTED_CHUNK = re.compile(r"""["']type["']: ?["']thinking""")

_RESERVED = {"messages", "tools", "add_generation_prompt", "chat_template", "strftime_now"}


class Convention(ABC):
    """What a maker's code does around a Jinja template, which the template does not do itself."""

    finding: tuple[str, str]
    """A topic and what holds for it, for `tokenway check`."""
    stop_strings: Sequence[str] = ()
    turn_ends: Sequence[str] = ()

    @abstractmethod
    def applies(self, source: str, vocabulary: Vocabulary) -> bool:
        """Whether a template with this source, on this vocabulary, is one of the maker's."""

    def messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        return messages

    def variables(self, conversation: Conversation) -> Json:
        """Further variables, or replacements for the usual ones."""
        return {}


@dataclass(frozen=True)
class _MessageShape:
    """The shape in which a template wants its messages."""

    content_lists: bool = False
    empty_content: bool = True
    """An empty string beside calls, as opposed to no content at all."""
    string_arguments: bool = False
    reasoning_chunk: bool = False
    """Reasoning leads the content, as opposed to being a field."""
    empty_reasoning: bool = False
    """An empty field in an assistant message that has no reasoning, as opposed to no field."""
    system_anywhere: bool = True
    system_between_users: bool = True

    def as_dict(self, message: Message) -> Json:
        fields: Json = {"role": "system" if message.role == "developer" else message.role}
        if self.content_lists or any(isinstance(part, Image) for part in message.parts):
            fields["content"] = [
                {"type": "image"} if isinstance(part, Image) else {"type": "text", "text": part}
                for part in message.parts
            ]
        elif message.parts or not message.calls or self.empty_content:
            fields["content"] = Guarded(text) if GUARD in (text := message.text()) else text
        if self.reasoning_chunk and message.reasoning:
            content = fields.get("content") or []
            chunks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            fields["content"] = [{"type": "thinking", "thinking": message.reasoning}, *chunks]
        elif message.reasoning is not None or (
            self.empty_reasoning and message.role == "assistant"
        ):
            for name in ("reasoning_content", "reasoning", "thinking"):
                fields[name] = message.reasoning or ""
        if message.calls:
            fields["tool_calls"] = [self._call(call) for call in message.calls]
        if message.call_id is not None:
            fields["tool_call_id"] = message.call_id
        if message.name is not None:
            fields["name"] = message.name
        return fields

    def _call(self, call: ToolCall) -> Json:
        arguments = call.arguments if self.string_arguments else call.values
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}


_Render = Callable[[Conversation, _MessageShape], str]
"""Gives no text if the template refuses."""


class JinjaTemplate(Template):
    keeps_text = True
    known_conventions: Sequence[Convention] = ()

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
        environment = ChatEnvironment()
        try:
            tree = environment.parse(self.source)
            names, words = variable_names(tree), string_constants(tree)
            self._template = environment.with_marked_text(tree, self._own)
        except TemplateSyntaxError as error:
            raise SetupError(f"Chat template, line {error.lineno}: {error.message}") from None
        self._for_tools = type(self)(files, own["tool_use"]) if "tool_use" in own else None
        self._conventions = [
            c for c in self.known_conventions if c.applies(self.source, files.vocabulary)
        ]
        self.stop_strings = [stop for c in self._conventions for stop in c.stop_strings]
        self.turn_ends = [end for c in self._conventions for end in c.turn_ends]
        self._pairs_by_id = "tool_call_id" in self.source
        self._text_switch: TextSwitch | None = None
        self._no_tools: list[Json] | None = None
        if self._needs_a_list_of_tools():
            self._no_tools = []
        self._shape = _find_shape(self._try, files.vocabulary)
        self.thinking = find_controls(names, words, self._ask_with)
        if not self.thinking.off:
            self._text_switch = find_text_switch(words, partial(self._try, shape=self._shape))
        self.takes_images = files.is_vision_model and self._writes_images()
        self.takes_documents = "documents" in names and self._writes_documents()

    @classmethod
    def recognise(cls, files: ModelFiles) -> str | None:
        return "the model comes with it" if "default" in files.templates else None

    def findings(self) -> dict[str, str]:
        with_tools = self._for_tools or self
        return {
            **super().findings(),
            **(self._text_switch.findings() if self._text_switch else {}),
            **_shape_findings(with_tools._try, with_tools._shape),
            **dict(convention.finding for convention in with_tools._conventions),
        }

    def moves_instructions(self, conversation: Conversation) -> bool:
        if conversation.tools and self._for_tools:
            return self._for_tools.moves_instructions(conversation)
        messages = conversation.messages
        return tuple(_with_placed_instructions(messages, self._shape)) != messages

    def render(self, conversation: Conversation) -> str:
        if conversation.tools and self._for_tools:
            return self._for_tools.render(conversation)
        for name in (_RESERVED | self.files.special_tokens.keys()) & conversation.options.keys():
            raise InvalidRequest(f"A request cannot set `{name}`.", f"chat_template_kwargs.{name}")
        return keep_as_text(
            self.files.guard,
            self._render(conversation, self._shape),
            lambda: self._render(without_typed_text(conversation), self._shape),
        )

    def _own(self, text: str) -> str:
        return self.files.guard.inside(text, OWN)

    def _with_own_thought_tags(self, message: Message) -> Message:
        """The guard has left only those two control strings of a message as they were."""
        if not (thought := inline_thought(message)):
            return message
        return replace(message, parts=(self._own(thought[0]), *message.parts[1:]))

    def _messages(
        self, messages: Sequence[Message], shape: _MessageShape, *, is_verbatim: bool
    ) -> list[Json]:
        if not self._pairs_by_id:
            messages = sort_results(messages)
        if not is_verbatim:
            messages = _with_placed_instructions(messages, shape)
        for convention in self._conventions:
            messages = convention.messages(messages)
        key = (self.files.guard, shape)
        return [m.derived.get(key) or self._as_dict(m, shape) for m in messages]

    def _as_dict(self, message: Message, shape: _MessageShape) -> Json:
        """The sandbox lets no template change it."""
        fields = shape.as_dict(self._with_own_thought_tags(message))
        message.derived[self.files.guard, shape] = fields
        return fields

    def _thinking_variables(self, conversation: Conversation) -> Json:
        # The usual names are always set, for a template that reads them only where no probe looks.
        usual: Json = {}
        if conversation.thinking is not None:
            usual["thinking"] = usual["enable_thinking"] = conversation.thinking
        if conversation.effort:
            usual["reasoning_effort"] = conversation.effort
        return usual | self.thinking.variables(conversation.thinking, conversation.effort)

    def _render(self, conversation: Conversation, shape: _MessageShape) -> str:
        tools = [{"type": "function", "function": tool.definition} for tool in conversation.tools]
        messages = conversation.messages
        if self._text_switch and conversation.thinking is not None:
            messages = self._text_switch.written_into(messages, thinking=conversation.thinking)
        variables = {
            **self._special_tokens,
            "documents": None,
            "messages": self._messages(messages, shape, is_verbatim=conversation.is_verbatim),
            "tools": tools or self._no_tools,
            "add_generation_prompt": conversation.add_generation_prompt,
            "strftime_now": prompt_date(conversation).strftime,
            **self._thinking_variables(conversation),
        }
        for convention in self._conventions:
            variables |= convention.variables(conversation)
        try:
            return self._template.render(variables | conversation.options)
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = unguard(str(error)).encode(errors="ignore").decode()
            raise InvalidRequest(f"The chat template refused: {cause}", "messages") from None

    def _try(self, conversation: Conversation, shape: _MessageShape) -> str:
        try:
            return self._render(conversation, shape).replace(OWN, "")
        except InvalidRequest:
            return ""

    def _ask_with(self, variables: Json) -> str:
        # A template that writes the time must not seem to change with the variables.
        options = {"current_date": "2025-01-01", **variables}
        return self._try(Conversation((Message("user", ("a",)),), options=options), self._shape)

    def _needs_a_list_of_tools(self) -> bool:
        """A template that is meant only for tool use loops over them without a check."""
        question = Conversation((Message("user", ("a",)),))
        listed = replace(question, options={"tools": []})
        return not self._try(question, _MessageShape()) and bool(self._try(listed, _MessageShape()))

    def _writes_documents(self) -> bool:
        return "zqzq" in self._ask_with({"documents": [{"title": "a", "text": "zqzq"}]})

    def _writes_images(self) -> bool:
        def controls(*parts: str | Image) -> int:
            text = self._try(Conversation((Message("user", parts),)), self._shape)
            return len(self.files.vocabulary.control_pattern.findall(text))

        return controls(Image(""), "a") > controls("a")


def _with_placed_instructions(
    messages: Sequence[Message], shape: _MessageShape
) -> Sequence[Message]:
    if shape.system_anywhere:
        return messages
    return fold_late_instructions(messages, keep_between_users=shape.system_between_users)


def _find_shape(render: _Render, vocabulary: Vocabulary) -> _MessageShape:
    shape = _MessageShape()
    question, lists = Conversation((_FIRST,)), replace(shape, content_lists=True)
    if "probe-one" not in render(question, shape) and "probe-one" in render(question, lists):
        shape = lists
    shape = replace(shape, empty_reasoning=_demands_reasoning(render, shape))

    shape = replace(
        shape,
        system_anywhere=_keeps_note_after(render, shape, _FIRST, _ANSWER),
        system_between_users=_keeps_note_after(render, shape, _FIRST),
    )

    for_calls = (
        replace(shape, string_arguments=string_arguments, empty_content=empty_content)
        for string_arguments in (False, True)
        for empty_content in (True, False)
    )
    shape = next((other for other in for_calls if _keeps_arguments(render, other)), shape)

    chunk = replace(shape, reasoning_chunk=True)
    # A model whose vocabulary lacks the template's tags would take a thought for an answer.
    between = _with_thought(render, chunk).partition(_THOUGHT)[2].partition(_ANSWER.text())[0]
    needs_chunk = vocabulary.control_pattern.search(between) and not _with_thought(render, shape)
    return chunk if needs_chunk else shape


def _shape_findings(render: _Render, shape: _MessageShape) -> dict[str, str]:
    reasoning = "a content chunk" if shape.reasoning_chunk else "a field of the message"
    arguments = "a JSON string" if shape.string_arguments else "an object"
    return {
        "past reasoning": reasoning if _with_thought(render, shape) else "not written",
        "past arguments": arguments if _keeps_arguments(render, shape) else "not written",
    }


def _demands_reasoning(render: _Render, shape: _MessageShape) -> bool:
    """Some templates do so only before calls, or only while thinking is on."""
    histories = (
        Conversation((_FIRST, _ANSWER, _SECOND)),
        Conversation((_FIRST, _CALL, _RESULT), (_TOOL,)),
    )
    return any(
        not render(history, other) and render(history, replace(other, empty_reasoning=True))
        for history in (*histories, *(replace(each, thinking=True) for each in histories))
        for other in (shape, replace(shape, string_arguments=True))
    )


def _keeps_note_after(render: _Render, shape: _MessageShape, *history: Message) -> bool:
    text = render(Conversation((*history, Message("system", ("probe-note",)), _SECOND)), shape)
    return bool(re.search(f"{history[-1].text()}.*probe-note", text, re.DOTALL))


def _keeps_arguments(render: _Render, shape: _MessageShape) -> bool:
    return "probe-x" in render(Conversation((_FIRST, _CALL, _RESULT), (_TOOL,)), shape)


def _with_thought(render: _Render, shape: _MessageShape) -> str:
    """A prompt that keeps past reasoning, if there is one. Most keep only the current turn's."""
    answer = replace(_ANSWER, reasoning=_THOUGHT)
    conversations = (
        Conversation((_FIRST, answer), thinking=True, add_generation_prompt=False),
        Conversation(
            (_FIRST, replace(answer, calls=_CALL.calls), _RESULT), (_TOOL,), thinking=True
        ),
    )
    texts = (render(conversation, shape) for conversation in conversations)
    return next((t for t in texts if _THOUGHT in t and not _PRINTED_CHUNK.search(t)), "")
