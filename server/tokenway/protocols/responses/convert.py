"""The request to a task."""

from collections.abc import Iterator
from dataclasses import replace

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Image, Message, ToolCall
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.task import Task
from tokenway.protocols.responses.request import (
    CallItem,
    Content,
    HostedTool,
    ImagePart,
    Item,
    MessageItem,
    NamedChoice,
    ReasoningItem,
    ResponsesBody,
    ResultItem,
)
from tokenway.protocols.responses.thoughts import unpack
from tokenway.protocols.responses.tools import INPUT, declared_tools, flat_name
from tokenway.protocols.thinking import thinking_fields
from tokenway.protocols.tools import leave_out_hosted


def to_task(body: ResponsesBody, model: ModelFormat, adjustments: Adjustments) -> Task:
    messages = [] if body.instructions is None else [Message("system", (body.instructions,))]
    messages += (
        [Message("user", (body.input,))] if isinstance(body.input, str) else _messages(body.input)
    )
    if not messages:
        raise InvalidRequest("`input` is empty.", "input")
    if "message.output_text.logprobs" in body.include:
        raise InvalidRequest("Logprobs are served by /v1/chat/completions only.", "include")
    for index, tool in enumerate(body.tools):
        if isinstance(tool, HostedTool):
            leave_out_hosted(index, adjustments)
    choice = body.tool_choice
    efforts = {"reasoning.effort": body.reasoning.effort} if body.reasoning.effort else {}
    conversation = Conversation(
        tuple(messages),
        tuple(declared.as_function() for declared in declared_tools(body.tools)),
        tool_choice="required" if isinstance(choice, NamedChoice) else choice,
        forced_tool=flat_name(choice.name, choice.namespace)
        if isinstance(choice, NamedChoice)
        else None,
        parallel_calls=body.parallel_tool_calls,
        response_format=body.text.format.response_format() if body.text.format else None,
        **thinking_fields(model, body.chat_template_kwargs, adjustments, efforts=efforts),
    )
    return Task(conversation, **body.task_fields(max_tokens=body.max_output_tokens))


def _parts(content: Content) -> tuple[str | Image, ...]:
    if isinstance(content, str):
        return (content,)
    return tuple(Image(p.image_url) if isinstance(p, ImagePart) else p.text for p in content)


def _messages(items: list[Item]) -> Iterator[Message]:
    """An assistant's reasoning, text and calls arrive as separate items, but are one turn."""
    turn: Message | None = None
    previous: Item | None = None
    for item in items:
        is_assistants = (
            not isinstance(item, ResultItem) and getattr(item, "role", "assistant") == "assistant"
        )
        is_second_text = isinstance(item, MessageItem) and isinstance(previous, MessageItem)
        if turn and (is_second_text or not is_assistants):
            yield turn
            turn = None
        if isinstance(item, ResultItem):
            yield Message("tool", _parts(item.output), call_id=item.call_id)
        elif isinstance(item, MessageItem) and not is_assistants:
            yield Message(item.role, _parts(item.content))
        else:
            turn = _with_item(turn or Message("assistant"), item)
        previous = item
    if turn:
        yield turn


def _with_item(turn: Message, item: MessageItem | ReasoningItem | CallItem) -> Message:
    if isinstance(item, MessageItem):
        return turn.with_more(_parts(item.content))
    if isinstance(item, ReasoningItem):
        content, summary = (
            "".join(p.text for p in ps or ()) for ps in (item.content, item.summary)
        )
        text = content or unpack(item.encrypted_content) or summary
        return replace(turn, reasoning=(turn.reasoning or "") + text or None)
    name = flat_name(item.name, item.namespace)
    if item.type == "custom_tool_call":
        call = ToolCall.of(item.call_id, name, {INPUT: item.input})
    else:
        call = ToolCall.parse(item.call_id, name, item.arguments)
    return replace(turn, calls=(*turn.calls, call))
