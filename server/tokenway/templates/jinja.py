"""Any Hugging Face Jinja template.

The text is that of `apply_chat_template`. Templates disagree on the shapes and the variables that
they accept, so each is tried at start-up to see which it needs.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jinja2 import TemplateSyntaxError

from tokenway.core.conversation import Conversation, Image, Json, Message
from tokenway.core.errors import InvalidRequest, SetupError
from tokenway.templates.base import Template
from tokenway.templates.conventions import Convention
from tokenway.templates.dates import prompt_date
from tokenway.templates.history import fold_late_instructions, sort_results
from tokenway.templates.message_shapes import MessageShape, find_shape, shape_findings
from tokenway.templates.sandbox import ChatEnvironment, string_constants, variable_names
from tokenway.templates.text_switch import TextSwitch, find_text_switch
from tokenway.templates.thinking import find_controls
from tokenway.tokens.files import ModelFiles
from tokenway.tokens.guard import inline_thought
from tokenway.tokens.marks import OWN, unguard
from tokenway.tokens.provenance import keep_as_text, without_typed_text

_RESERVED = {"messages", "tools", "add_generation_prompt", "chat_template", "strftime_now"}


def _with_placed_instructions(
    messages: Sequence[Message], shape: MessageShape
) -> Sequence[Message]:
    if shape.system_anywhere:
        return messages
    return fold_late_instructions(messages, keep_between_users=shape.system_between_users)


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
        self._shape = find_shape(self._try, files.vocabulary)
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
            **shape_findings(with_tools._try, with_tools._shape),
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
        self, messages: Sequence[Message], shape: MessageShape, *, is_verbatim: bool
    ) -> list[Json]:
        if not self._pairs_by_id:
            messages = sort_results(messages)
        if not is_verbatim:
            messages = _with_placed_instructions(messages, shape)
        for convention in self._conventions:
            messages = convention.messages(messages)
        key = (self.files.guard, shape)
        return [m.derived.get(key) or self._as_dict(m, shape) for m in messages]

    def _as_dict(self, message: Message, shape: MessageShape) -> Json:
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

    def _render(self, conversation: Conversation, shape: MessageShape) -> str:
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

    def _try(self, conversation: Conversation, shape: MessageShape) -> str:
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
        return not self._try(question, MessageShape()) and bool(self._try(listed, MessageShape()))

    def _writes_documents(self) -> bool:
        return "zqzq" in self._ask_with({"documents": [{"title": "a", "text": "zqzq"}]})

    def _writes_images(self) -> bool:
        def controls(*parts: str | Image) -> int:
            text = self._try(Conversation((Message("user", parts),)), self._shape)
            return len(self.files.vocabulary.control_pattern.findall(text))

        return controls(Image(""), "a") > controls("a")
