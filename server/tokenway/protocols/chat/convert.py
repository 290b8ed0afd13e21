"""The request to a task."""

from dataclasses import replace
from typing import Literal, NamedTuple

from tokenway.core.adjustments import Adjustments, document_note
from tokenway.core.conversation import Conversation, Message, Tool
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.task import Task
from tokenway.protocols.chat.history import to_messages
from tokenway.protocols.chat.request import ChatBody
from tokenway.protocols.chat.tools import (
    AllowedChoice,
    AnyTool,
    ChatTool,
    CustomTool,
    InputFormat,
    Named,
    NamedChoice,
)
from tokenway.protocols.tools import (
    custom_tool,
    leave_out_hosted,
    refuse_only_hosted,
    with_additions,
)

_SYSTEM = Message("system")


class _Choice(NamedTuple):
    mode: Literal["none", "auto", "required"]
    forced: str | None = None
    allowed: set[str] | None = None


def to_task(body: ChatBody, model_format: ModelFormat, adjustments: Adjustments) -> Task:
    fields = body.sampling_fields(adjustments)
    return Task(
        _conversation(body, model_format, adjustments), n=body.n, rules=body.text_rules(), **fields
    )


def _conversation(
    body: ChatBody, model_format: ModelFormat, adjustments: Adjustments
) -> Conversation:
    if body.continues and body.add_generation_prompt:
        cause = "`continue_final_message` and `add_generation_prompt` cannot both be true."
        adjustments.add("add_generation_prompt", cause)
    choice, wanted = _choice(body), body.response_format
    messages = [
        each
        for index, message in enumerate(body.messages)
        for each in message.unadjusted or to_messages(message, index, adjustments)
    ]
    if not messages:
        raise InvalidRequest("No message has content.", "messages")
    # A proxy may have written it in both ways.
    if (texts := body.system_texts) and messages[0] != (system := Message("system", texts)):
        first = messages[0]
        if first.is_instruction:
            messages[0] = replace(first, parts=(*texts, *first.parts))
        else:
            messages.insert(0, system)
    thinking = body.thinking_fields(model_format, adjustments)
    if body.documents:
        if model_format.template.value.takes_documents and "documents" not in thinking["options"]:
            thinking["options"] = thinking["options"] | {"documents": body.documents}
        else:
            adjustments.add("documents", "The template has no place for `documents`.")
            messages = _with_documents(messages, body.documents)
    return Conversation(
        tuple(messages),
        _tools(body, choice, adjustments),
        tool_choice=choice.mode,
        forced_tool=choice.forced,
        parallel_calls=body.parallel_tool_calls and not body.wants_function_call,
        response_format=wanted.response_format() if wanted else None,
        add_generation_prompt=body.add_generation_prompt is not False and not body.continues,
        continue_final_message=body.continues,
        **thinking,
    )


def _with_documents(messages: list[Message], documents: list[dict[str, str]]) -> list[Message]:
    """They follow the system text."""
    texts = []
    for document in documents:
        lines = [f"{key}: {text}" for key, text in document.items() if key not in ("title", "text")]
        text = "\n".join(filter(None, [*lines, document.get("text")]))
        texts.append(document_note(text, document.get("title")))
    first, rest = (messages[0], messages[1:]) if messages[0].is_instruction else (_SYSTEM, messages)
    return [first.with_more(("\n".join(texts),), "\n\n"), *rest]


def _choice(body: ChatBody) -> _Choice:
    is_legacy = "tool_choice" not in body.model_fields_set
    match body.function_call if is_legacy else body.tool_choice:
        case Named(name=name) | NamedChoice(function=Named(name=name)):
            return _Choice("required", name)
        case AllowedChoice(allowed_tools=allowed):
            return _Choice(allowed.mode, None, {tool.function.name for tool in allowed.tools})
        case "none":
            return _Choice("none")
        case "required" | "any":
            return _Choice("required")
    return _Choice("auto")


def _tools(body: ChatBody, choice: _Choice, adjustments: Adjustments) -> tuple[Tool, ...]:
    own = _functions(body.tools, "tools", adjustments)
    added = [
        tool
        for index, message in enumerate(body.messages)
        if message.tools
        for tool in _functions(message.tools, f"messages[{index}].tools", adjustments)
    ]
    tools = with_additions([*own, *body.functions], added)
    has_hosted = len(own) + len(added) < len(body.declared_tools)
    if body.web_search_options is not None:
        leave_out_hosted("web_search_options", adjustments)
        has_hosted = True
    refuse_only_hosted(tools, has_hosted=has_hosted, may_call=choice.mode != "none")
    return tuple(tool for tool in tools if choice.allowed is None or tool.name in choice.allowed)


def _functions(tools: list[AnyTool], field: str, adjustments: Adjustments) -> list[Tool]:
    functions = []
    for index, tool in enumerate(tools):
        if isinstance(tool, ChatTool):
            functions.append(tool.function)
        elif isinstance(tool, CustomTool):
            custom, grammar = tool.custom, (tool.custom.format or InputFormat()).grammar
            functions.append(
                custom_tool(custom.name, custom.description, grammar.syntax, grammar.definition)
            )
        else:
            leave_out_hosted(f"{field}[{index}]", adjustments)
    return functions
