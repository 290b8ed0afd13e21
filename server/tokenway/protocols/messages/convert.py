"""The request to a task."""

import json
from typing import Literal

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Message, Tool
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.formats.reader import TextRules
from tokenway.pipeline.task import Task
from tokenway.protocols.attachments import foreign_item
from tokenway.protocols.messages.blocks import TextBlock, ToolDefinition
from tokenway.protocols.messages.history import History
from tokenway.protocols.messages.request import CountBody
from tokenway.protocols.tools import (
    function_tool,
    leave_out_hosted,
    refuse_only_hosted,
    with_additions,
)

_CHOICES: dict[str, Literal["none", "auto", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
_ATTRIBUTION = "x-anthropic-billing-header:"
"""Claude Code leads with this block. It tells the model nothing, and it breaks the prefix cache."""


def to_task(body: CountBody, model_format: ModelFormat, adjustments: Adjustments) -> Task:
    fields = body.generation_fields(body.max_tokens, adjustments)
    rules = TextRules(tuple(filter(None, body.stop_sequences)))
    # The protocol demands max_tokens, so clients send a large one whatever the context is.
    return Task(
        _conversation(body, model_format, adjustments),
        rules=rules,
        max_tokens_is_ceiling=True,
        **fields,
    )


def _conversation(
    body: CountBody, model_format: ModelFormat, adjustments: Adjustments
) -> Conversation:
    system = _system(body, adjustments)
    messages = [Message("system", system)] if system else []
    effort, history = body.output_config.effort, History(adjustments)
    last_user = max((i for i, turn in enumerate(body.messages) if turn.role == "user"), default=-1)
    for index, turn in enumerate(body.messages):
        if turn.role == "system":
            effort = (turn.output_config and turn.output_config.effort) or effort
            if turn.output_config and not turn.content:
                continue
        said = list(history.messages(turn, index))
        if not (
            turn.role == "system" and turn.clear_at == "next_user_message" and index < last_user
        ):
            messages += said
    if not messages:
        raise InvalidRequest("No message has content.", "messages")

    choice = body.tool_choice
    if choice.type == "tool" and not choice.name:
        raise InvalidRequest("`tool_choice.name`: Field required", "tool_choice.name")
    _note_unserved(body, adjustments)
    wanted = body.output_config.format or body.output_format
    is_prefill = messages[-1].role == "assistant" and not messages[-1].calls
    return Conversation(
        tuple(messages),
        _tools(body, history, adjustments),
        tool_choice=_CHOICES[choice.type],
        forced_tool=choice.name if choice.type == "tool" else None,
        parallel_calls=not choice.disable_parallel_tool_use,
        response_format=wanted.response_format() if wanted else None,
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
        # Here effort is a hint for any reply, so it counts only where there is thinking.
        **body.thinking_fields(model_format, adjustments, hint=effort),
    )


def _system(body: CountBody, adjustments: Adjustments) -> tuple[str, ...]:
    if isinstance(body.system, str):
        texts = [body.system]
    else:
        texts = [
            b.text if isinstance(b, TextBlock) else foreign_item(b.fields, "system", adjustments)
            for b in body.system
        ]
    if body.instructions not in ("", *texts):
        texts.append(body.instructions)
    return tuple(t for t in texts if not (t.startswith(_ATTRIBUTION) and "\n" not in t.strip()))


def _tools(body: CountBody, history: History, adjustments: Adjustments) -> tuple[Tool, ...]:
    hosted = [index for index, tool in enumerate(body.tools) if tool.is_hosted]
    for index in hosted:
        leave_out_hosted(f"tools[{index}]", adjustments)
    # A deferred tool is found through a search tool, which has to be one that the client runs.
    can_search = not any("tool_search" in (body.tools[at].type or "") for at in hosted) and any(
        not (tool.is_hosted or tool.defer_loading) for tool in body.tools
    )
    offered = {**history.offered, body.tool_choice.name or "": True}

    def shown(tools: list[ToolDefinition]) -> list[Tool]:
        return [
            _tool(tool)
            for tool in tools
            if not tool.is_hosted
            and offered.get(tool.name, not (tool.defer_loading and can_search))
        ]

    tools = with_additions(shown(body.tools), shown(history.added))
    refuse_only_hosted(
        tools,
        has_hosted=bool(hosted or body.mcp_servers),
        may_call=body.tool_choice.type != "none",
    )
    return tools


def _tool(tool: ToolDefinition) -> Tool:
    examples = [
        f"Example input: {json.dumps(example, ensure_ascii=False)}"
        for example in tool.input_examples or ()
    ]
    description = "\n".join(filter(None, [tool.description, *examples])) or tool.description
    return function_tool(tool.name, description, tool.input_schema, tool.strict)


def _note_unserved(body: CountBody, adjustments: Adjustments) -> None:
    edits = body.context_management.edits if body.context_management else ()
    asked = {
        "context_management": any(not edit.type.startswith("clear_thinking") for edit in edits),
        "output_config.task_budget": body.output_config.task_budget,
        "container": body.container,
        "mcp_servers": body.mcp_servers,
    }
    for field in filter(asked.get, asked):
        adjustments.add(field, f"`{field}` is not supported.")
