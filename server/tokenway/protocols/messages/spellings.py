"""The names and shapes that OpenAI's protocols have for this one's fields."""

from typing import Any

from tokenway.core.conversation import Json
from tokenway.protocols.loose import as_parts, unnested
from tokenway.protocols.turns import as_role, calls_of, thought_of, with_images

_OWN_NAMES = {
    "stop": "stop_sequences",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "response_format": "output_format",
}
_CHOICES = {"required": "any", "function": "tool"}


def translate(raw: Json) -> list[str]:
    """Renames fields in place. Returns those that lose to a different value under the own name."""
    if isinstance(raw.get("stop"), str):
        raw["stop"] = [raw["stop"]]
    overruled = [
        name
        for name, own in _OWN_NAMES.items()
        if name in raw and raw.setdefault(own, raw[name]) != raw[name]
    ]
    raw["tool_choice"] = choice = _choice(raw.get("tool_choice", "auto"))
    if isinstance(choice, dict) and isinstance(parallel := raw.get("parallel_tool_calls"), bool):
        if choice.get("disable_parallel_tool_use") is None:
            choice["disable_parallel_tool_use"] = not parallel
        elif choice["disable_parallel_tool_use"] == parallel:
            overruled.append("parallel_tool_calls")
    return overruled


def _choice(sent: Any) -> Any:
    choice = {"type": sent} if isinstance(sent, str) else unnested(sent)
    if not isinstance(choice, dict) or not isinstance(kind := choice.get("type"), str):
        return choice
    return choice | {"type": _CHOICES.get(kind, kind)}


def as_turn(sent: Any) -> Any:
    """A history may hold turns of chat completions, from before a change of provider."""
    if not isinstance(sent, dict) or "role" not in sent:
        return sent
    sent = with_images(sent)
    role, content = as_role(sent["role"]), sent.get("content")
    if role in ("tool", "function"):
        id = sent.get("tool_call_id")
        return {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": id, "content": content}],
        }
    turn = sent | {"role": "system" if role == "developer" else role}
    calls, thought = calls_of(sent), thought_of(sent)
    if role != "assistant" or not (calls or thought):
        return turn
    blocks = as_parts([content] if content and isinstance(content, str) else content or [])
    blocks = blocks if isinstance(blocks, list) else [{"type": "text", "text": blocks}]
    if thought and not any(block["type"] == "thinking" for block in blocks):
        blocks.insert(0, {"type": "thinking", "thinking": thought})
    blocks += [{"input": call.get("arguments")} | call | {"type": "tool_use"} for call in calls]
    return turn | {"content": blocks}
