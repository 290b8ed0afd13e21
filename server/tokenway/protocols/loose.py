"""Values in the shapes that clients give them, where a protocol's own shape is narrower."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, model_validator

from tokenway.protocols.long_json import dumps

_ATTACHED = {"image_url", "input_audio", "audio_url", "video_url", "inline_data", "inlineData"}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else dumps(value).decode()


Text = Annotated[str, BeforeValidator(as_text)]
"""Null is empty, and any other value is its JSON."""


def as_schema(value: Any) -> Any:
    """A schema may be a boolean, and Lua and PHP write an empty object as `[]`."""
    return {} if value is True or value == [] else {"not": {}} if value is False else value


Schema = Annotated[dict[str, Any] | None, BeforeValidator(as_schema)]
"""None is unset, and `{}` allows any value."""


def as_parts(content: Any) -> Any:
    """A message's content as a text or as typed parts."""
    return _as_parts(with_typed_attachments(content))


def with_typed_attachments(content: Any) -> Any:
    """Not for a tool's result, where such an object is data."""
    return [_with_type(item, _ATTACHED) for item in content] if type(content) is list else content


def _as_parts(content: Any) -> Any:
    """Clients also send one bare part, strings in a list, and a tool's result as plain JSON."""
    if content is None or isinstance(content, str):
        return content
    items = [_with_type(i, {"text"}) for i in content] if isinstance(content, list) else [content]
    if items and not any(isinstance(item, str) or _is_typed(item) for item in items):
        return _json(content)
    return [item if _is_typed(item) else {"type": "text", "text": _json(item)} for item in items]


def as_output(content: Any) -> Any:
    """The same for a tool's result. JavaScript leaves out the text of one that is undefined."""
    parts = _as_parts(content)
    if not isinstance(parts, list):
        return parts
    return [part | {"text": ""} if part == {"type": "text"} else part for part in parts]


def _with_type(item: Any, types: set[str]) -> Any:
    """In Bedrock's, Gemini's and vLLM's parts, the one key may stand for the `type`."""
    is_untyped = isinstance(item, dict) and len(item) == 1 and item.keys() <= types
    return {"type": next(iter(item))} | item if is_untyped else item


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
