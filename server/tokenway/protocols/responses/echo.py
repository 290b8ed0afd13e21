"""The fields of a response that say how it was asked for. Open Responses requires all of them."""

from tokenway.core.conversation import Json
from tokenway.core.sampling import Sampling
from tokenway.protocols.responses.items import SchemaFormat
from tokenway.protocols.responses.request import ResponsesBody
from tokenway.protocols.responses.tools import AnyTool, FunctionTool, Namespace, declared_by
from tokenway.protocols.writer import ReplyContext

_AS_SENT = """
instructions max_output_tokens max_tool_calls metadata parallel_tool_calls previous_response_id
prompt_cache_key safety_identifier
""".split()
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


def echo(body: ResponsesBody, sampling: Sampling, context: ReplyContext) -> Json:
    """What was adjusted has the value that was used."""
    reasoning = body.reasoning_options
    return {
        **{name: getattr(body, name) for name in _AS_SENT},
        **{
            name: getattr(sampling if getattr(body, name) is None else body, name)
            for name in _SAMPLING
        },
        "background": False,
        "service_tier": "default",
        "top_logprobs": body.top_logprobs if body.wants_logprobs else 0,
        "truncation": "disabled"
        if (body.truncation or context.truncation) == "disabled"
        else "auto",
        "reasoning": {
            "effort": reasoning.effort or body.reasoning_effort,
            "summary": body.summary,
            "mode": reasoning.mode and "standard",
            "context": reasoning.context and "auto",
        },
        "text": {"format": _format(body, context), "verbosity": "medium"},
        "tools": [_tool(tool) for tool in body.tools if any(declared_by(tool))],
        "tool_choice": _choice(body),
    }


def _format(body: ResponsesBody, context: ReplyContext) -> Json:
    wanted = body.text.format
    if not isinstance(wanted, SchemaFormat):
        return {"type": wanted.type if wanted else "text"}
    fields = wanted.model_dump(by_alias=True) | {"strict": bool(wanted.strict)}
    # OpenAI's types require the schema here, and those of Open Responses allow only null.
    return fields | {"schema": None} if context.is_open_responses else fields


def _tool(tool: AnyTool) -> Json:
    if isinstance(tool, Namespace):
        members = [_tool(each.tool) for each in declared_by(tool) if each]
        return tool.model_dump(exclude_unset=True, exclude={"tools"}) | {"tools": members}
    return tool.model_dump(exclude_unset=not isinstance(tool, FunctionTool))


def _choice(body: ResponsesBody) -> str | Json:
    if isinstance(choice := body.tool_choice, str):
        return choice
    if choice.type == "allowed_tools":
        tools = [tool.model_dump(exclude_none=True) for tool in choice.tools if tool.flat_name]
        return {"type": choice.type, "mode": choice.mode, "tools": tools}
    kind = "function" if choice.type == "tool" else choice.type
    return {"type": kind, "name": choice.name, "namespace": choice.namespace}
