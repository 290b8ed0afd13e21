"""Values in the shapes that clients give them, where a protocol's own shape is narrower."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, model_validator

from tokenway.core.conversation import Json
from tokenway.protocols.long_json import dumps


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else dumps(value).decode()


Text = Annotated[str, BeforeValidator(as_text)]
"""Null is empty, and any other value is its JSON."""


def as_calls(calls: Any) -> list[Any]:
    """A past turn's calls, also from one bare call.

    A client that gathers calls by their index leaves holes, and Lua writes no calls as `{}`.
    """
    listed = calls if isinstance(calls, list) else [calls]
    return [call if isinstance(call, dict) else {"arguments": call} for call in listed if call]


def as_legacy_call(call: Any) -> Any:
    """Go writes a `function_call` that is not set as one with empty fields."""
    return next((each for each in as_calls(call) if any(each.values())), None)


def as_thought(value: Any) -> str:
    """Where a text belongs, some clients keep the thought's parts, or an object with its text."""
    if isinstance(value, list):
        return "".join(map(as_thought, value))
    if isinstance(value, dict):
        return as_thought(next(filter(None, map(value.get, _THOUGHT_FIELDS)), None))
    return as_text(value)


_THOUGHT_FIELDS = ("thinking", "text", "content", "summary")


def calls_of(turn: Json) -> list[Json]:
    """Those of a chat turn, each with its `name` and `arguments` beside its `id`."""
    calls = [*as_calls(turn.get("tool_calls")), as_legacy_call(turn.get("function_call"))]
    return [unnested(call) for call in calls if call]


def thought_of(turn: Json) -> str:
    """That of a chat turn, under whichever name it has."""
    names = ("reasoning", "reasoning_content", "thinking", "thinking_blocks", "reasoning_details")
    return next(filter(None, (as_thought(turn.get(name)) for name in names)), "")


def as_object(value: Any) -> Any:
    """Lua and PHP write an empty object as `[]`."""
    return {} if value == [] else value


Parameters = Annotated[dict[str, Any] | None, BeforeValidator(as_object)]
_ROLES = {
    "human": "user",
    **dict.fromkeys(("ai", "model"), "assistant"),
    **dict.fromkeys(("ipython", "observation"), "tool"),
}


def as_role(role: Any) -> Any:
    """Frameworks and models' own formats have other words for the roles."""
    return _ROLES.get(role.lower(), role.lower()) if isinstance(role, str) else role


def as_parts(content: Any) -> Any:
    """Clients also send one bare part, strings in a list, and a tool's result as plain JSON."""
    if content is None or isinstance(content, str):
        return content
    items = list(map(_with_type, content)) if isinstance(content, list) else [content]
    if items and not any(isinstance(item, str) or _is_typed(item) for item in items):
        return _json(content)
    return [item if _is_typed(item) else {"type": "text", "text": _json(item)} for item in items]


def as_output(content: Any) -> Any:
    """The same for a tool's result. JavaScript leaves out the text of one that is undefined."""
    parts = as_parts(content)
    if not isinstance(parts, list):
        return parts
    return [part | {"text": ""} if part == {"type": "text"} else part for part in parts]


def _with_type(item: Any) -> Any:
    """Bedrock's and Gemini's text parts have no `type`."""
    return {"type": "text"} | item if isinstance(item, dict) and item.keys() == {"text"} else item


def _is_typed(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("type"), str)


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def unnested(raw: Any) -> Any:
    """Chat completions has an object's fields one level down, under the name of its type."""
    if isinstance(raw, dict):
        inner = raw.get(str(raw.get("type") or "function"))
        return {**inner, **raw} if isinstance(inner, dict) else raw
    return raw


def nested(raw: Any) -> Any:
    """The reverse, for chat completions."""
    if not isinstance(raw, dict):
        return raw
    kind = str(raw.get("type") or "function")
    fields = {name: value for name, value in raw.items() if name != "type"}
    return raw if kind in raw or not fields else {"type": kind, kind: fields}


class Flat(BaseModel):
    _unnest = model_validator(mode="before")(staticmethod(unnested))


class Nested(BaseModel):
    _nest = model_validator(mode="before")(staticmethod(nested))
