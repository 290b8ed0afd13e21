"""The names that OpenAI's protocols have for this one's fields."""

from typing import Any

from tokenway.core.conversation import Json
from tokenway.protocols.loose import unnested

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
