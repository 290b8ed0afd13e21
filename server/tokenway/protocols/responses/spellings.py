"""The names and shapes that chat completions and Messages have for this protocol's fields."""

from typing import Any

from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest
from tokenway.protocols.loose import with_typed_attachments
from tokenway.protocols.turns import as_role, as_thought, calls_of, thought_of, with_images

_OWN_NAMES = {
    "messages": "input",
    "system": "instructions",
    "max_completion_tokens": "max_output_tokens",
    "max_tokens": "max_output_tokens",
    "stop_sequences": "stop",
    "functions": "tools",
    "function_call": "tool_choice",
    "response_format": "text.format",
}
_MODES = {"any": "required", "required": "required", "auto": "auto", "none": "none"}
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")


def translate(raw: Json) -> list[str]:
    """Renames fields in place. Returns those that lose to a different value under the own name."""
    overruled = []
    for name, own in _OWN_NAMES.items():
        if name not in raw:
            continue
        holder, value = raw, _joined(raw.pop(name)) if name == "system" else raw.pop(name)
        if own.startswith("text.") and isinstance(text := raw.get("text", {}), dict):
            holder = raw["text"] = dict(text)
        if holder.get(key := own.removeprefix("text.")) is None:
            holder[key] = value
        elif holder[key] != value:
            overruled += _settle(holder, key, name, value)
    if isinstance(sent := raw.get("input"), dict | list):
        items = sent if isinstance(sent, list) else [sent]
        raw["input"] = [{"role": "user", "content": i} if isinstance(i, str) else i for i in items]
    if isinstance(choice := raw.get("tool_choice"), str):
        raw["tool_choice"] = _MODES.get(choice, choice)
    elif isinstance(choice, dict):
        if choice.get("disable_parallel_tool_use"):
            raw.setdefault("parallel_tool_calls", False)
        raw["tool_choice"] = _MODES.get(str(choice.get("type")), choice)
    return overruled


def _settle(holder: Json, own: str, name: str, value: Any) -> list[str]:
    """For a field with two values. No text and no tool is dropped, but an option gives way."""
    if own == "input":
        raise InvalidRequest("`input` and `messages` differ. Send the history in one.", own)
    if own == "instructions" and isinstance(holder[own], str) and isinstance(value, str):
        holder[own] = "\n".join(filter(None, (value, holder[own])))
    elif own == "tools" and isinstance(holder[own], list) and isinstance(value, list):
        holder[own] = holder[own] + value
    else:
        return [name]
    return []


def with_turn_fields(message: Json) -> Json:
    """Gathers the thought, the calls and the results of another protocol's turn."""
    message = dict(with_images(message))
    calls = calls_of(message)
    thoughts: list[Json] = []
    results: list[Json] = []
    others: list[Any] = []
    if isinstance(content := message.get("content"), list):
        if as_role(message.get("role")) == "assistant":
            places = {"tool_use": calls, **dict.fromkeys(_THOUGHTS, thoughts)}
        else:
            places = {"tool_result": results}
        for part in content:
            kind = str(part.get("type")) if isinstance(part, dict) else ""
            places.get(kind, others).append(part)
        is_users = as_role(message.get("role", "user")) == "user"
        message = message | {"content": with_typed_attachments(others) if is_users else others}
    thought = thought_of(message) or as_thought(thoughts)
    return message | {"reasoning_content": thought, "tool_calls": calls, "tool_results": results}


def _joined(blocks: Any) -> Any:
    if isinstance(blocks, list):
        texts = [block.get("text") if isinstance(block, dict) else None for block in blocks]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    return blocks
