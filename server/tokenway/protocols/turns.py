"""A past turn's role, thought and calls, in the spellings that clients have for them."""

from typing import Any

from tokenway.core.conversation import Json
from tokenway.core.data_urls import as_data_url
from tokenway.protocols.loose import as_text, unnested

_THOUGHT_FIELDS = ("thinking", "text", "content", "summary")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("ai", "model"), "assistant"),
    **dict.fromkeys(("ipython", "observation"), "tool"),
}


def as_role(role: Any) -> Any:
    """Frameworks and models' own formats have other words for the roles."""
    return _ROLES.get(role.lower(), role.lower()) if isinstance(role, str) else role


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


def calls_of(turn: Json) -> list[Json]:
    """Those of a chat turn, each with its `name` and `arguments` beside its `id`."""
    calls = [*as_calls(turn.get("tool_calls")), as_legacy_call(turn.get("function_call"))]
    return [unnested(call) for call in calls if call]


def thought_of(turn: Json) -> str:
    """That of a chat turn, under whichever name it has."""
    names = ("reasoning", "reasoning_content", "thinking", "thinking_blocks", "reasoning_details")
    return next(filter(None, (as_thought(turn.get(name)) for name in names)), "")


def with_images(turn: Any) -> Any:
    """Ollama has a user's images beside the content, as bare base64."""
    images = turn.get("images") if isinstance(turn, dict) else None
    if not (images and isinstance(images, list) and as_role(turn.get("role", "user")) == "user"):
        return turn
    parts = [
        {"type": "image_url", "image_url": {"url": _as_url(each)}}
        if isinstance(each, str)
        else each
        for each in images
    ]
    content = turn.get("content") or []
    return turn | {"content": [*parts, *(content if isinstance(content, list) else [content])]}


def _as_url(image: str) -> str:
    return image if "://" in image[:16] else as_data_url(image)
