"""The request to a task."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Image, Message, Tool, ToolCall
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.formats.reader import TextRules
from tokenway.pipeline.task import Task
from tokenway.protocols.messages.request import (
    CountBody,
    ImageBlock,
    InlineSource,
    TextBlock,
    ThinkingBlock,
    ToolDefinition,
    ToolReference,
    ToolResult,
    ToolUse,
    Turn,
)
from tokenway.protocols.tools import function_tool, leave_out_hosted

_CHOICES: dict[str, Literal["none", "auto", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
_ATTRIBUTION = "x-anthropic-billing-header:"
"""Claude Code leads with this block. It tells the model nothing, and it breaks the prefix cache."""


def to_task(body: CountBody, model: ModelFormat, adjustments: Adjustments) -> Task:
    fields = body.task_fields(max_tokens=body.max_tokens)
    rules = TextRules(tuple(filter(None, body.stop_sequences)))
    # The protocol demands max_tokens, so clients send a large one whatever the context is.
    return Task(
        _conversation(body, model, adjustments), rules=rules, max_tokens_is_ceiling=True, **fields
    )


def _conversation(body: CountBody, model: ModelFormat, adjustments: Adjustments) -> Conversation:
    texts = [body.system] if isinstance(body.system, str) else [b.text for b in body.system]
    system = tuple(
        text for text in texts if not (text.startswith(_ATTRIBUTION) and "\n" not in text.strip())
    )
    messages = [Message("system", system)] if system else []
    effort = body.output_config.effort
    last_user = max((i for i, turn in enumerate(body.messages) if turn.role == "user"), default=-1)
    for index, turn in enumerate(body.messages):
        if turn.role == "system":
            effort = (turn.output_config and turn.output_config.effort) or effort
            is_cleared = turn.clear_at == "next_user_message" and index < last_user
            if is_cleared or (turn.output_config and not turn.content):
                continue
        messages += _messages(turn, index)
    if not messages:
        raise InvalidRequest("No message has content.", "messages")

    choice = body.tool_choice
    if choice.type == "tool" and not choice.name:
        raise InvalidRequest("`tool_choice.name`: Field required", "tool_choice.name")
    tools = []
    for index, tool in enumerate(body.tools):
        if tool.type in (None, "custom"):
            tools.append(_tool(tool))
        else:
            leave_out_hosted(index, adjustments)
    wanted = body.output_config.format or body.output_format
    is_prefill = messages[-1].role == "assistant" and not messages[-1].calls
    return Conversation(
        tuple(messages),
        tuple(tools),
        tool_choice=_CHOICES[choice.type],
        forced_tool=choice.name if choice.type == "tool" else None,
        parallel_calls=not choice.disable_parallel_tool_use,
        response_format=wanted.response_format() if wanted else None,
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
        # Here effort is a hint for any reply, so it counts only where there is thinking.
        **body.thinking_fields(model, adjustments, hint=effort),
    )


def _tool(tool: ToolDefinition) -> Tool:
    examples = [
        f"Example input: {json.dumps(example, ensure_ascii=False)}"
        for example in tool.input_examples or ()
    ]
    description = "\n".join(filter(None, [tool.description, *examples])) or tool.description
    return function_tool(tool.name, description, tool.input_schema, tool.strict)


def _result(block: ToolResult) -> Message:
    content = block.content or ""
    parts = (content,) if isinstance(content, str) else tuple(map(_part, content))
    result = Message("tool", parts, call_id=block.tool_use_id)
    # No template has a place for the flag, so the text has to say it.
    if block.is_error and "error" not in result.text()[:20].lower():
        return replace(result, parts=("Error: ",)).with_more(parts)
    return result


def _part(block: TextBlock | ImageBlock | ToolReference) -> str | Image:
    if not isinstance(block, ImageBlock):
        return block.text
    source = block.source
    return Image(f"data:;base64,{source.data}" if isinstance(source, InlineSource) else source.url)


def _messages(turn: Turn, index: int) -> Iterator[Message]:
    at = f"messages[{index}].content"
    if turn.content is None:
        raise InvalidRequest(f"`{at}`: Field required", at)
    if isinstance(turn.content, str):
        yield Message(turn.role, (turn.content,))
        return
    message, has_results, after_text = Message(turn.role), False, False
    for block in turn.content:
        if isinstance(block, TextBlock | ImageBlock):
            # A text that a thought or a call interrupted is still one text.
            parts = (_part(block),)
            goes_on = turn.role == "assistant" and not after_text
            message = (
                message.with_more(parts)
                if goes_on
                else replace(message, parts=message.parts + parts)
            )
        elif turn.role != ("user" if isinstance(block, ToolResult) else "assistant"):
            raise InvalidRequest(f"`{at}`: a {turn.role} message cannot hold {block.type}.", at)
        elif isinstance(block, ToolResult):
            yield _result(block)
            has_results = True
        elif isinstance(block, ToolUse):
            call = ToolCall.of(block.id, block.name, block.input)
            message = replace(message, calls=(*message.calls, call))
        elif isinstance(block, ThinkingBlock):
            message = replace(message, reasoning=(message.reasoning or "") + block.thinking or None)
        after_text = isinstance(block, TextBlock)
    if message.parts or not has_results:
        yield message
