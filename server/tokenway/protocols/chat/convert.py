"""The request to a task."""

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Image, Message, ToolCall
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.task import Task
from tokenway.protocols.chat.request import (
    CalledFunction,
    ChatBody,
    ChatMessage,
    ImagePart,
    NamedChoice,
    Part,
    TextPart,
)
from tokenway.protocols.thinking import thinking_fields


def to_task(body: ChatBody, model: ModelFormat, adjustments: Adjustments) -> Task:
    fields = body.sampling_fields(adjustments)
    if body.thinking and body.thinking_token_budget is None:
        fields["thinking_budget"] = body.thinking.budget_tokens
    return Task(_conversation(body, model), n=body.n, rules=body.text_rules(), **fields)


def _conversation(body: ChatBody, model: ModelFormat) -> Conversation:
    if body.continue_final_message and body.add_generation_prompt:
        raise InvalidRequest(
            "`continue_final_message` and `add_generation_prompt` cannot both be true.",
            "continue_final_message",
        )
    choice, wanted = body.tool_choice, body.response_format
    mode = body.thinking.type if body.thinking else None
    return Conversation(
        tuple(_message(message, index) for index, message in enumerate(body.messages)),
        tuple(tool.function for tool in body.tools),
        tool_choice="required" if isinstance(choice, NamedChoice) else choice,
        forced_tool=choice.function.name if isinstance(choice, NamedChoice) else None,
        parallel_calls=body.parallel_tool_calls,
        response_format=wanted.response_format() if wanted else None,
        add_generation_prompt=body.add_generation_prompt is not False
        and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
        **thinking_fields(model, body.chat_template_kwargs, mode, body.reasoning_effort),
    )


def _message(message: ChatMessage, index: int) -> Message:
    def refuse(field: str, cause: str) -> InvalidRequest:
        return InvalidRequest(f"`messages[{index}].{field}`: {cause}", f"messages[{index}].{field}")

    content = message.refusal if message.content is None else message.content
    parts = (content,) if isinstance(content, str) else tuple(map(_part, content or ()))
    if message.role != "assistant":
        if content is None and message.role not in ("tool", "function"):
            raise refuse("content", "Field required")
        if message.tool_calls:
            raise refuse("tool_calls", "only an assistant makes calls")
        role = "tool" if message.role == "function" else message.role
        return Message(role, parts, call_id=message.tool_call_id, name=message.name)
    if message.reasoning and message.reasoning_content not in (None, "", message.reasoning):
        raise refuse("reasoning", "it differs from `reasoning_content`")
    calls = [_call(call.id, call.function) for call in message.tool_calls or ()]
    if message.function_call:
        calls.append(_call("", message.function_call))
    reasoning = message.reasoning or message.reasoning_content or None
    return Message("assistant", parts, reasoning, tuple(calls), name=message.name)


def _part(part: Part) -> str | Image:
    if isinstance(part, ImagePart):
        return Image(part.image_url.url)
    return part.text if isinstance(part, TextPart) else part.refusal


def _call(id: str, function: CalledFunction) -> ToolCall:
    if isinstance(function.arguments, dict):
        return ToolCall.of(id, function.name, function.arguments)
    return ToolCall.parse(id, function.name, function.arguments or "")
