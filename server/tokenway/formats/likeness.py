"""Whether a built-in encoder writes the prompts of a model's own Jinja template.

A model can have a family's tokens and architecture, and yet another name, system text or markup.
"""

from datetime import datetime
from itertools import product

from tokenway.core.conversation import Conversation, Message, Tool, ToolCall
from tokenway.core.errors import InvalidRequest, SetupError
from tokenway.families.jinja import JinjaWithConventions
from tokenway.templates.base import Template

_SYSTEM, _QUESTION = Message("system", ("Be brief.",)), Message("user", ("Is it dry?",))
_PLACE = {"place": {"type": "string", "description": "A town."}}
_TOOL = Tool(
    {
        "name": "forecast",
        "description": "The weather.",
        "parameters": {"type": "object", "properties": _PLACE, "required": ["place"]},
    }
)
_CALL = ToolCall.of("a1B2c3D4e", _TOOL.name, {"place": "Bern"})
_LOOP = (
    Message("assistant", reasoning="I must look.", calls=(_CALL,)),
    Message("tool", ("Dry.",), call_id=_CALL.id, name=_TOOL.name),
)
_PROBES = {
    "a question": ((_QUESTION,), ()),
    "system text": ((_SYSTEM, _QUESTION), ()),
    "a past answer": ((_QUESTION, Message("assistant", ("Yes.",)), _QUESTION), ()),
    "tools": ((_SYSTEM, _QUESTION), (_TOOL,)),
    "a call and its result": ((_SYSTEM, _QUESTION, *_LOOP), (_TOOL,)),
}
_DATE = datetime(2025, 1, 1)


def first_difference(encoder: Template) -> str | None:
    """What the model's template writes otherwise. What one of the two refuses does not count."""
    try:
        own = JinjaWithConventions(encoder.files)
    except SetupError:
        return None
    for (subject, (messages, tools)), thinking in product(_PROBES.items(), (None, True, False)):
        conversation = Conversation(messages, tools, thinking=thinking, date=_DATE)
        try:
            ours, theirs = encoder.render(conversation), own.render(conversation)
        except InvalidRequest:
            continue
        if _essence(encoder, ours) != _essence(encoder, theirs):
            return subject
    return None


def _essence(encoder: Template, prompt: str) -> str:
    prompt = prompt.removeprefix(encoder.files.special_tokens.get("bos_token") or "")
    return encoder.departures.sub("", prompt) if encoder.departures else prompt
