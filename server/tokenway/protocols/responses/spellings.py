"""The names and shapes that chat completions and Messages have for this protocol's fields."""

from typing import Any

from tokenway.core.conversation import Json
from tokenway.protocols.turns import as_role, as_thought, calls_of, thought_of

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
            overruled.append(name)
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


def with_turn_fields(message: Json) -> Json:
    """Gathers the thought, the calls and the results of another protocol's turn."""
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
        message = message | {"content": others}
    thought = thought_of(message) or as_thought(thoughts)
    return message | {"reasoning_content": thought, "tool_calls": calls, "tool_results": results}


def own_name(field: str) -> str:
    """For a field that the pipeline names as chat completions does."""
    if field.startswith("response_format."):  # A keyword of its schema.
        return field.replace("response_format", _OWN_NAMES["response_format"], 1)
    name = field.partition("[")[0]
    return "reasoning.effort" if name == "reasoning_effort" else _OWN_NAMES.get(name, field)


def _joined(blocks: Any) -> Any:
    if isinstance(blocks, list):
        texts = [block.get("text") if isinstance(block, dict) else None for block in blocks]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    return blocks
