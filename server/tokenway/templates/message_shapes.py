"""The shape in which a Jinja template wants its messages, found by trying each."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenway.core.conversation import Conversation, Image, Json, Message, Tool, ToolCall
from tokenway.tokens.guard import Guarded
from tokenway.tokens.marks import GUARD
from tokenway.tokens.vocabulary import Vocabulary

_FIRST, _SECOND = Message("user", ("probe-one",)), Message("user", ("probe-two",))
_ANSWER = Message("assistant", ("probe-answer",))
_TOOL = Tool({"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}})
_CALL = Message("assistant", calls=(ToolCall.parse("a1B2c3D4e", "f", '{"x": "probe-x"}'),))
_RESULT = Message("tool", ("1",), call_id="a1B2c3D4e", name="f")
_THOUGHT = "probe-thought"
_PRINTED_CHUNK = re.compile(r"""["']type["']: ?["']thinking""")


@dataclass(frozen=True)
class MessageShape:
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


Render = Callable[[Conversation, MessageShape], str]
"""Gives no text if the template refuses."""


def find_shape(render: Render, vocabulary: Vocabulary) -> MessageShape:
    shape = MessageShape()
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


def shape_findings(render: Render, shape: MessageShape) -> dict[str, str]:
    reasoning = "a content chunk" if shape.reasoning_chunk else "a field of the message"
    arguments = "a JSON string" if shape.string_arguments else "an object"
    return {
        "past reasoning": reasoning if _with_thought(render, shape) else "not written",
        "past arguments": arguments if _keeps_arguments(render, shape) else "not written",
    }


def _demands_reasoning(render: Render, shape: MessageShape) -> bool:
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


def _keeps_note_after(render: Render, shape: MessageShape, *history: Message) -> bool:
    text = render(Conversation((*history, Message("system", ("probe-note",)), _SECOND)), shape)
    return bool(re.search(f"{history[-1].text()}.*probe-note", text, re.DOTALL))


def _keeps_arguments(render: Render, shape: MessageShape) -> bool:
    return "probe-x" in render(Conversation((_FIRST, _CALL, _RESULT), (_TOOL,)), shape)


def _with_thought(render: Render, shape: MessageShape) -> str:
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
