"""The request to a task."""

from typing import Any

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Message
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.formats.reader import TextRules
from tokenway.pipeline.task import Task
from tokenway.protocols.responses.active_tools import ActiveTools
from tokenway.protocols.responses.history import History, placed_items
from tokenway.protocols.responses.items import UpdateItem
from tokenway.protocols.responses.request import ResponsesBody
from tokenway.protocols.tools import refuse_only_hosted


def to_task(body: ResponsesBody, model_format: ModelFormat, adjustments: Adjustments) -> Task:
    _report_unserved(body, adjustments)
    history, tools = History(adjustments), ActiveTools(body.tools, adjustments)
    if body.recalled.is_cut:
        history.note_lost_start()
    for place, item in placed_items(body):
        history.add(item, place)
        tools.add(item, place)
        if isinstance(item, UpdateItem):
            _update(body, item)
    instructions = [] if body.instructions is None else [Message("system", (body.instructions,))]
    if not (messages := (*instructions, *history.messages())):
        raise InvalidRequest("`input` is empty.", "input")
    body.declare(tools.tools())
    conversation = Conversation(
        messages,
        parallel_calls=body.parallel_tool_calls,
        response_format=body.text.format.response_format() if body.text.format else None,
        add_generation_prompt=body.add_generation_prompt is not False
        and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
        **_tool_fields(body, has_hosted=tools.has_hosted),
        **body.thinking_fields(model_format, adjustments),
    )
    stops = filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)
    fields = body.generation_fields(body.max_output_tokens, adjustments)
    return Task(conversation, rules=TextRules(tuple(stops)), **fields)


def _report_unserved(body: ResponsesBody, adjustments: Adjustments) -> None:
    reasoning = body.reasoning_options
    unserved = (
        ("background", body.background, "A response is made while its request waits."),
        ("context_management", body.context_management, "This server compacts no history."),
        (
            "add_generation_prompt",
            body.add_generation_prompt and body.continue_final_message,
            "`continue_final_message` and `add_generation_prompt` cannot both be true.",
        ),
        ("text.verbosity", body.text.verbosity in ("low", "high"), "No template has a verbosity."),
        ("reasoning.summary", body.summary == "concise", "The summary is the whole reasoning."),
        ("reasoning.mode", reasoning.mode not in (None, "standard"), "There is only one mode."),
        (
            "reasoning.context",
            reasoning.context not in (None, "auto"),
            "The template decides which past reasoning the model sees.",
        ),
    )
    for field, is_asked, cause in unserved:
        if is_asked:
            adjustments.add(field, cause)


def _update(body: ResponsesBody, item: UpdateItem) -> None:
    """The response then shows the options that it was made with."""
    if item.reasoning and (effort := item.reasoning.effort):
        body.reasoning = body.reasoning_options.model_copy(update={"effort": effort})
    if item.text and item.text.format:
        body.text = body.text.model_copy(update={"format": item.text.format})


def _tool_fields(body: ResponsesBody, *, has_hosted: bool) -> dict[str, Any]:
    tools = [declared.as_function() for declared in body.declared.values()]
    choice, forced = body.tool_choice, None
    if isinstance(choice, str):
        mode, offered = choice, tools
    elif choice.type == "allowed_tools":
        names = {tool.flat_name for tool in choice.tools}
        mode, has_hosted = choice.mode, "" in names
        offered = tools = [tool for tool in tools if tool.name in names]
    else:
        mode, forced = "required", choice.flat_name
        if not forced and choice.type in ("function", "custom", "tool"):
            raise InvalidRequest("`tool_choice.name`: Field required", "tool_choice.name")
        offered, has_hosted = (tools, has_hosted) if forced else ([], True)
    refuse_only_hosted(offered, has_hosted=has_hosted, may_call=mode != "none")
    return {"tools": tuple(tools), "tool_choice": mode, "forced_tool": forced}
